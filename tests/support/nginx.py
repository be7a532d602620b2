"""A real nginx on loopback."""

import os
from pathlib import Path

from tests.support.programs import program
from tests.support.worker import Program

TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


class Nginx(Program):
    """`with Nginx(folder, "location / { proxy_pass …; }") as nginx:` serves at `nginx.url`.

    `server` is the inside of one server block. For more, give the inside of the http block as
    `http`, and the `port` that it listens on.
    """

    def __init__(self, folder, server=None, *, http="", port=None):
        super().__init__(port)
        self.folder = Path(folder) / f"nginx-{self.port}"
        self.log_file = self.folder / "error.log"
        if server is not None:
            http += f"\nserver {{\nlisten 127.0.0.1:{self.port};\n{server}\n}}"
        paths = "\n".join(f"{name}_temp_path {name};" for name in TEMPORARY)
        # One process keeps the user that started it, so root or not, it can use the folder.
        self.config = (
            "daemon off;\nmaster_process off;\npid nginx.pid;\nerror_log stderr;\n"
            f"{'user root;' if os.geteuid() == 0 else ''}\n"
            f"events {{}}\nhttp {{\naccess_log off;\n{paths}\n{http}\n}}\n"
        )

    def start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "nginx.conf").write_text(self.config)
        command = [program("nginx"), "-p", self.folder, "-c", "nginx.conf", "-e", "stderr"]
        return self.launch(command)
