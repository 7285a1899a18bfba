# From the top of the repository: docker build -f deploy/Dockerfile -t benchd .
ARG BASE=python:3.11.17-slim-bookworm

FROM ${BASE} AS build
WORKDIR /source
COPY . .
RUN python3 -m venv /opt/benchd \
 && /opt/benchd/bin/pip install --no-cache-dir --constraint constraints.txt . \
 && /opt/benchd/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
COPY --from=build /opt/benchd /opt/benchd
RUN install -d -o 10001 -g 10001 -m 700 /var/lib/benchd
# The daemon and `benchd pause` both find /var/lib/benchd without a flag.
ENV PATH=/opt/benchd/bin:$PATH XDG_STATE_HOME=/var/lib
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 9788
ENTRYPOINT ["benchd"]
CMD ["run", "/etc/benchd/benchd.yaml", "--listen=:9788"]
