# The operator's image. Ray clusters use images of their own.
FROM python:3.11-slim
COPY pyproject.toml README.md LICENSE /build/
COPY src /build/src
RUN pip install --no-cache-dir '/build[kubernetes]' && rm -r /build \
    && useradd --uid 1000 --no-create-home raytide
USER 1000
ENTRYPOINT ["raytide"]
CMD ["operator"]
