# A simulated board: an SSH server, Python and ONNX Runtime, and nothing of the provider.
FROM python:3.11-slim-bookworm

COPY constraints.txt /tmp/
# The package makes host keys, which every copy of the image would share.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-server \
    && rm -r /etc/ssh/ssh_host_* /var/lib/apt/lists/* \
    && pip install --no-cache-dir --constraint /tmp/constraints.txt onnx onnxruntime \
    && useradd --create-home --password '*' board
COPY docker/device/serve /usr/local/bin/

USER board
EXPOSE 2222
CMD ["serve"]
