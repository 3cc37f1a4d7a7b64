# The server, without torch. docs/deploying.md says how to run it.

FROM python:3.13-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
COPY . /source
RUN python -m venv /opt/inlaid && /opt/inlaid/bin/pip install --no-cache-dir /source/slim

FROM python:3.13-slim
COPY --from=build /opt/inlaid /opt/inlaid
RUN useradd --uid 1000 inlaid && install -d -o inlaid /cache
USER inlaid
# Models and their packed weights both go under XDG_CACHE_HOME.
ENV PATH=/opt/inlaid/bin:$PATH XDG_CACHE_HOME=/cache
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["inlaid"]
CMD ["serve", "--host", "0.0.0.0"]
