ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build
WORKDIR /source
COPY pyproject.toml README.md pytest_mini_broker.py ./
COPY broker broker
COPY cli cli
RUN python -m venv /opt/broker && /opt/broker/bin/pip install --no-cache-dir .

FROM ${BASE_IMAGE}
# A new named volume takes its owner from this directory.
RUN useradd --uid 10001 --user-group --no-create-home broker \
    && install -d -o broker -g broker /var/lib/broker
COPY --from=build /opt/broker /opt/broker
ENV PATH=/opt/broker/bin:$PATH BROKER_HOST=0.0.0.0 BROKER_DATA_DIR=/var/lib/broker
USER 10001:10001
VOLUME /var/lib/broker
EXPOSE 7670 5672 15672
# It logs in with BROKER_URL, which must be set if the default user is replaced or TLS is on.
HEALTHCHECK --interval=5s --timeout=15s --start-period=60s CMD ["broker", "status"]
CMD ["broker", "start"]
