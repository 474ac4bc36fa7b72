# Uses most of the keys that `store` supports, with real PostgreSQL, Redis and nginx servers.
x-back: &back
  networks: [back]

services:
  db:
    <<: *back
    image: postgres:${POSTGRES_TAG}
    environment:
      POSTGRES_PASSWORD_FILE: /run/secrets/password
    secrets: [password]
    volumes:
      - data:/var/lib/postgresql/data
      - ./seed:/docker-entrypoint-initdb.d:ro
    healthcheck:
      test: [CMD, pg_isready, -U, postgres]

  migrate:
    <<: *back
    image: postgres:${POSTGRES_TAG}
    entrypoint: [psql, -h, db, -U, postgres]
    command: -c "INSERT INTO guests VALUES ('${GUEST:?}')"
    env_file: migrate.env
    depends_on:
      db: { condition: service_healthy }

  cache:
    extends: { file: common.yaml, service: redis }
    user: "999"
    restart: always
    networks:
      back: { aliases: [sessions] }

  web:
    image: nginx
    ports: ["80"]
    networks: [default, back]
    configs:
      - { source: site, target: /etc/nginx/conf.d/site.conf }
    read_only: true
    tmpfs: [/run, /var/lib/nginx]
    depends_on:
      migrate: { condition: service_completed_successfully }
      cache: { condition: service_started }

  debugger:
    image: absent
    profiles: [debug]

networks: { back: }
volumes: { data: }
secrets:
  password: { file: ./password }
configs:
  site:
    content: |
      error_log stderr;
      server { listen 80; location / { return 200 "hello from $$hostname"; } }
