"""`python -m adcp_http`, the same as `adcp-http`."""

from adcp_http.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
