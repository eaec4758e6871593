FROM python:3.13-slim AS build
COPY pyproject.toml README.md LICENSE /source/
COPY kthena /source/kthena
COPY plugins_builtin /source/plugins_builtin
RUN python -m venv /opt/kthena && /opt/kthena/bin/pip install --no-cache-dir /source

FROM python:3.13-slim
COPY --from=build /opt/kthena /opt/kthena
ENV PATH=/opt/kthena/bin:$PATH
USER 65532
ENTRYPOINT ["kthena"]
CMD ["run"]
