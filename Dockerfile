FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml hatch_build.py README.md LICENSE ./
COPY adcp_http adcp_http
RUN python -m venv /opt/adcp && /opt/adcp/bin/pip install --no-cache-dir ".[postgresql,redis]"

FROM python:3.11-slim
COPY --from=build /opt/adcp /opt/adcp
RUN install -d -o 10001 /data
# Your own agent goes in /app, and is named by MCP_SERVER.
ENV PATH=/opt/adcp/bin:$PATH PYTHONPATH=/app HOME=/data MCP_BIND_HOST=0.0.0.0
USER 10001:10001
# The default store and the generated token are in .adcp/ below the working directory.
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=15s CMD python -c \
    "import http.client as h; p = '$MCP_PORT'; c = h.HTTPConnection('127.0.0.1', int(p if p.isdigit() else '${PORT:-8000}')); c.request('GET', '/ready'); exit(c.getresponse().status != 200)"
CMD ["adcp-http", "serve"]
