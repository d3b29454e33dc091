# The example Flask application on PostgreSQL and Redis: `docker compose up --build`, then
# http://127.0.0.1:8000. `docker compose logs dashboard` has the dashboard's link.
# Only those two ports are published, and only to this machine.
x-app: &app
  build: .
  init: true
  environment:
    DATABASE_URL: postgresql+psycopg://app:${POSTGRES_PASSWORD:-example}@postgres:5432/app
    REDIS_URL: redis://redis:6379/0

x-after-migration: &after-migration
  restart: unless-stopped
  depends_on:
    migrate:
      condition: service_completed_successfully
    redis:
      condition: service_healthy

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: app
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-example}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, since the server that first sets up the database listens on a socket alone.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, app]
      interval: 2s
      retries: 30

  redis:
    image: redis:7
    restart: unless-stopped
    # Runs are kept in PostgreSQL, and outlive whatever Redis forgets.
    command: [redis-server, --save, ""]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 30

  migrate:
    <<: *app
    command: [flask, --app, expenses, init-db]
    depends_on:
      postgres:
        condition: service_healthy

  worker:
    <<: [*app, *after-migration]
    command: [celery, --app, make_celery, worker, --concurrency, "2"]
    deploy:
      replicas: 2
    # A worker that is told to stop first finishes the items in progress.
    stop_grace_period: 2m
    healthcheck:
      test: [CMD-SHELL, 'celery --app make_celery inspect ping --timeout 5 --destination "celery@$$(hostname)"']
      interval: 30s
      timeout: 20s
      start_period: 30s

  web:
    <<: [*app, *after-migration]
    ports:
      - 127.0.0.1:${PORT:-8000}:8000
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/')"]
      interval: 10s
      timeout: 5s
      start_period: 10s

  dashboard:
    <<: [*app, *after-migration]
    command: [flask, --app, expenses, fanflow, dashboard, --host, 0.0.0.0, --port, "8765"]
    ports:
      - 127.0.0.1:8765:8765

volumes:
  postgres:
