# nginx, two replicas and PostgreSQL. See docs/deployment.md.
name: adcp

x-agent: &agent
  build: ..
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  stop_grace_period: 30s # above MCP_SHUTDOWN_GRACE_SECONDS
  depends_on:
    postgres: {condition: service_healthy}
  volumes:
    - ./app:/app:ro
  environment:
    MCP_SERVER: ${MCP_SERVER:-}
    MCP_AUTH_TOKENS: ${MCP_AUTH_TOKENS:?set it to name:token}
    MCP_METRICS_TOKEN: ${MCP_METRICS_TOKEN:-}
    MCP_TRUST_PROXY: 172.28.0.10
    MCP_HELMET_HSTS: "true"
    MCP_HELMET_HSTS_MAX_AGE: "31536000"
    MCP_STORE_URL: postgresql://adcp@postgres/adcp
    PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a password for the database}

services:
  # Fixed addresses, since nginx looks a name up only when it starts.
  agent-1:
    <<: *agent
    networks:
      default: {ipv4_address: 172.28.0.11}

  agent-2:
    <<: *agent
    networks:
      default: {ipv4_address: 172.28.0.12}

  nginx:
    image: nginx:stable-alpine
    restart: unless-stopped
    ports: ["443:443"]
    networks:
      default: {ipv4_address: 172.28.0.10}
    depends_on:
      agent-1: {condition: service_healthy}
      agent-2: {condition: service_healthy}
    volumes:
      - ./nginx.conf:/etc/adcp/nginx.conf:ro
      - ./tls:/etc/adcp/tls:ro
    command:
      - sh
      - -c
      - >-
        sed -e s/127.0.0.1:8001/172.28.0.11:8000/ -e s/127.0.0.1:8002/172.28.0.12:8000/
        /etc/adcp/nginx.conf > /etc/nginx/conf.d/default.conf
        && exec nginx -g 'daemon off;'

  postgres:
    image: postgres:15-alpine
    restart: unless-stopped
    environment:
      POSTGRES_USER: adcp
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a password for the database}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, adcp]
      interval: 5s
      retries: 12

networks:
  default:
    ipam:
      config:
        - {subnet: 172.28.0.0/24, ip_range: 172.28.0.128/25}

volumes:
  postgres:
