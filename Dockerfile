# `blockwright serve`, with no PyTorch. See docs/guides/serve-a-model.md.
FROM python:3.13-slim

RUN --mount=target=/source,rw pip install --no-cache-dir '/source[serve,audio,image]' \
    && useradd --create-home blockwright \
    && install -d -o blockwright /cache
USER blockwright
# Kernels are compiled for the CPU that runs them. A volume here keeps them from start to start.
ENV BLOCKWRIGHT_CACHE_DIR=/cache

EXPOSE 8000
HEALTHCHECK --start-period=2m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["blockwright", "serve", "--host", "0.0.0.0"]
