"""A caller of the gateway's own routes, and a web server of the test's."""

import base64
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jsonschema
import requests
from conftest import FIXTURES

SMALL = (FIXTURES / "weather.opus").read_bytes()
SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()


class Api:
    """Every JSON answer is checked against the gateway's description of its route."""

    def __init__(self, gateway, key="any"):
        self.url, self.session = gateway.url, requests.Session()
        self.session.trust_env = False
        self.session.headers["Authorization"] = "Bearer " + key
        self.document = self.session.get(self.url + "/openapi.json").json()

    def __call__(self, method, path, **options):
        answer = self.session.request(method, self.url + path, timeout=400, **options)
        assert answer.headers["X-Request-Id"]
        if answer.headers.get("Content-Type") == "application/json":
            route = re.sub(r"(?<=/v1/jobs/)[^/]+", "{id}", path.split("?")[0])
            responses = self.document["paths"][route][method.lower()]["responses"]
            schema = responses[str(answer.status_code) if answer.ok else "default"]["content"]["application/json"]
            jsonschema.Draft202012Validator(schema["schema"] | {"components": self.document["components"]}).validate(
                answer.json()
            )
        return answer

    def transcribe(self, audio=SMALL, **fields):
        return self("POST", "/v1/audio/transcriptions", files={"file": audio}, data=fields)

    def submit(self, audio=SMALL, idempotency_key=None, **fields):
        return self(
            "POST", "/v1/jobs", files={"file": audio}, data=fields, headers={"Idempotency-Key": idempotency_key}
        )

    def wait(self, job):
        return self("GET", f"/v1/jobs/{job['id']}?wait=120").json()

    def listed(self, query=""):
        return [job["id"] for job in self("GET", "/v1/jobs?" + query).json()["data"]]

    def usage(self):
        days = self("GET", "/v1/usage").json()["days"]
        return sum(day["requests"] for day in days), round(sum(day["audio_seconds"] for day in days), 3)


class Site(ThreadingHTTPServer):
    """`routes` has a status, headers and a body for each path. `/stall` never ends its body, and `/hang` never answers."""

    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.routes, self.seen = {}, []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def at(self, path):
        return [(headers, body) for own, headers, body in self.seen if own == path]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.split("?")[0]
        length = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            return
        self.server.seen.append((path, dict(self.headers), body))
        if path == "/hang":
            time.sleep(600)
        status, headers, body = self.server.routes.get(path, (200, {}, b""))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
        if path == "/stall":
            time.sleep(600)

    do_POST = do_GET

    def log_message(self, *_):
        pass
