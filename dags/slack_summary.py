"""Send a failed night's summary to Slack. Any other Airflow notifier takes the same text.

It needs apache-airflow-providers-slack, and the webhook in the connection ``slack_default``.
"""

from airflow.providers.slack.notifications.slack_webhook import SlackWebhookNotifier
from airflow.sdk import DAG

from airflow_edge_provider.fleet import FleetTaskGroup

# To Slack, <...> is a link or a mention, and the summary quotes what devices have said.
MESSAGE = """{{
    (ti.xcom_pull(task_ids="fleet.report", key="message") or "The night's report failed.")
    | replace("&", "&amp;") | replace("<", "&lt;") | replace(">", "&gt;")
}}"""

with DAG("edgebench_slack", schedule=None, max_active_runs=1, tags=["edgebench"]):
    fleet = FleetTaskGroup("fleet.yaml")
    for task in (fleet.report, fleet.gate):
        task.on_failure_callback = [SlackWebhookNotifier(slack_webhook_conn_id="slack_default", text=MESSAGE)]
