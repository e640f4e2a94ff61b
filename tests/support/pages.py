"""The pages over a real store, without Airflow's login."""

import html
import re
from html.parser import HTMLParser

from fastapi.testclient import TestClient

from airflow_edge_provider.plugin.routes import create_app
from airflow_edge_provider.report.reader import Reader
from airflow_edge_provider.store import Store


def client_of(location):
    return TestClient(create_app(lambda: Reader(Store(location), lambda dag_id: True)))


class Page(HTMLParser):
    def __init__(self, response):
        super().__init__()
        assert response.status_code == 200, response.text
        self.tags, self.text, self.html = [], "", response.text
        self.feed(response.text.partition("</head>")[2])

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def link(self, text):
        return html.unescape(re.search(rf'href="([^"]*)"[^>]*>\s*{re.escape(text)}<', self.html)[1])

    def links(self):
        return {attrs["href"] for tag, attrs in self.tags if tag == "a" and "href" in attrs}
