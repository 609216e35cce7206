"""A stand-in for Confluent's schema registry: the routes that a reader uses."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from urllib.parse import urlsplit
from uuid import UUID


class StandIn(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.schemas, self.status, self.logins = [], 200, []
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def register(self, kind, schema, **references):
        """Returns the header of its messages. Its subject is its id."""
        listed = [
            {"name": name, "subject": str(int.from_bytes(header)), "version": 1}
            for name, header in references.items()
        ]
        self.schemas.append({"schemaType": kind, "schema": schema, "references": listed})
        return len(self.schemas).to_bytes(5)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.logins.append(self.headers["Authorization"])
        parts, status = urlsplit(self.path).path.split("/"), self.server.status
        name = parts[3] if parts[1] == "schemas" else parts[2]
        number = UUID(name).int if parts[2] == "guids" else int(name)
        if status == 0:
            return
        if status != 200:
            body = {"error_code": status, "message": self.responses[status][0]}
        elif number > len(self.server.schemas):
            status, body = 404, {"error_code": 40403, "message": "Schema not found"}
        else:
            body = self.server.schemas[number - 1]
            body = body | {"id": number, "subject": str(number), "version": 1, "guid": name}
            if body["schemaType"] == "PROTOBUF" and "format=serialized" not in self.path:
                body["schema"] = 'syntax = "proto3";'
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass
