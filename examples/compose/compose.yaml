# A shop that takes orders over HTTP, and ships them in the background. `docker compose up` runs this file too.
x-python: &python
  image: python:3.13-slim
  working_dir: /app
  volumes: ["./app:/app:ro"]
  restart: on-failure
  depends_on:
    migrate: { condition: service_completed_successfully }

services:
  db:
    image: postgres:17
    environment:
      POSTGRES_HOST_AUTH_METHOD: trust
    volumes: ["data:/var/lib/postgresql/data"]
    healthcheck:
      test: pg_isready -U postgres
      interval: 5s

  migrate:
    image: postgres:17
    command: psql -h db -U postgres -v ON_ERROR_STOP=1 -f /schema.sql
    volumes: ["./schema.sql:/schema.sql:ro"]
    depends_on:
      db: { condition: service_healthy }

  api:
    <<: *python
    command: python3 api.py
    ports: ["8000:8000"]

  worker:
    <<: *python
    command: python3 worker.py

volumes:
  data:
