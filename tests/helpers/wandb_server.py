"""A W&B server on loopback, with the subset of the protocol that ``wandb.init`` and ``wandb sync`` need."""

import gzip
import json
import os
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

ENTITY = {"id": "entity", "name": "tester"}


class WandbServer(ThreadingHTTPServer):
    """Stores what clients upload.

    Attributes:
        is_available: If false, every request gets status 503.
        runs: By run id, the latest value of each variable of its ``upsertBucket`` mutations.
        history_lines: By run id and offset, the uploaded history lines.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_available = True
        self.runs = defaultdict(dict)
        self.history_lines = defaultdict(dict)

    def get_history(self):
        """Return the rows of the only run that has any."""
        [lines] = self.history_lines.values()
        return [json.loads(lines[offset]) for offset in range(len(lines))]

    def store_file_stream(self, run_id, request):
        if chunk := request.get("files", {}).get("wandb-history.jsonl"):
            for index, line in enumerate(chunk["content"]):
                self.history_lines[run_id][chunk["offset"] + index] = line
        return {}

    def execute_query(self, query, variables):
        run_id = variables.get("name")
        if "upsertBucket" in query:
            self.runs[run_id] |= {key: value for key, value in variables.items() if value is not None}
            entity = ENTITY | {"name": self.runs[run_id].get("entity") or ENTITY["name"]}
            project = {"name": self.runs[run_id].get("project"), "entity": entity}
            return {"upsertBucket": {"bucket": {"id": run_id, "name": run_id, "project": project}}}
        if "RunResumeStatus" in query:
            return {"model": {"entity": ENTITY, "bucket": self.get_resume_status(run_id)}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables["files"]]
            return {"createRunFiles": {"uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "user", "entity": ENTITY["name"], "flags": "{}"}}

    def get_resume_status(self, run_id):
        if not (lines := self.history_lines.get(run_id)):
            return None
        return {
            "name": run_id,
            "historyLineCount": len(lines),
            "historyTail": json.dumps([lines[max(lines)]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "summaryMetrics": lines[max(lines)],
            "config": "{}",
            "wandbConfig": '{"t": 1}',
        }


class RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, response = self.rfile.read(int(self.headers.get("Content-Length", 0))), {}
        is_available = self.server.is_available
        if is_available and self.command == "POST":
            request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
            if self.path.endswith("/file_stream"):
                response = self.server.store_file_stream(self.path.split("/")[-2], request)
            else:
                response = {
                    "data": self.server.execute_query(request["query"], request.get("variables") or {})
                }
        self.send_response(200 if is_available else 503)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    do_PUT = do_POST

    def log_message(self, *_):
        """Do not log requests."""


@pytest.fixture
def wandb_server(monkeypatch, tmp_path):
    """Start a server, and configure its URL and an API key for every W&B client of the test."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    with WandbServer() as server:
        variables = {
            "BASE_URL": server.url,
            "ERROR_REPORTING": "false",
            "API_KEY": "0" * 40,
            "_DISABLE_STATS": "true",
            "_DISABLE_META": "true",
        } | {f"{name}_DIR": str(tmp_path / "wandb-home") for name in ("CONFIG", "CACHE", "DATA")}
        for name, value in variables.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
