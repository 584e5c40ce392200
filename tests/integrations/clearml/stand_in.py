"""A stand-in for a ClearML server: enough for the real clearml-agent to register, take a task and run it."""

import base64
import json
import re
import socket
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

ACCESS_KEY, SECRET_KEY = "STANDINACCESSKEY", "stand-in-s3cr3t-key"
API_VERSION = "2.23"
_STATUS_AFTER = {"started": "in_progress", "completed": "completed", "failed": "failed", "stopped": "stopped"}


class Refusal(Exception):
    pass


class StandIn:
    def __init__(self):
        self.queues, self.workers, self.tasks = {}, {}, {}
        self.calls = []  # (endpoint, request), refused ones too
        self.tokens = {}  # with their expiry
        self.token_life_s = 3600
        self.outage = None  # an HTTP status, "hang-up" or "garbage"
        self.before = {}  # by endpoint: a function of the request that runs first
        self._lock = threading.RLock()
        self._servers = []
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.listen(listener)

    def listen(self, listener):
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        server.socket.close()
        server.socket, server.stand_in, server.handle_error = listener, self, lambda *_: None
        self._servers.append(server)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    @property
    def env(self):
        hosts = dict.fromkeys(("CLEARML_API_HOST", "CLEARML_WEB_HOST", "CLEARML_FILES_HOST"), self.url)
        return {**hosts, "CLEARML_API_ACCESS_KEY": ACCESS_KEY, "CLEARML_API_SECRET_KEY": SECRET_KEY}

    def queue(self, name):
        with self._lock:
            return self.queues.setdefault(
                name, {"id": uuid.uuid4().hex, "name": name, "tags": [], "entries": []}
            )

    def enqueue(self, queue, code="pass", count=1):
        """Queues tasks that run this Python text, and returns them."""
        script = {"diff": code, "entry_point": "task.py", "working_dir": ".", "binary": "python3"}
        blank = {
            "name": "task",
            "type": "training",
            "status": "queued",
            "status_message": "",
            "execution": {},
        }
        tasks = [{**blank, "id": uuid.uuid4().hex, "script": script, "log": []} for _ in range(count)]
        with self._lock:
            self.tasks.update((task["id"], task) for task in tasks)
            self.queue(queue)["entries"] += [{"task": task["id"]} for task in tasks]
        return tasks

    def add_worker(self, worker_id, task=None):
        """Lists a worker that has no agent behind it."""
        with self._lock:
            self.workers[worker_id] = {"id": worker_id, **({"task": {"id": task}} if task else {})}

    def count(self, endpoint):
        return sum(name == endpoint for name, _ in self.calls)

    def issue_token(self):
        claims = {"exp": time.time() + self.token_life_s, "api_version": API_VERSION, "id": uuid.uuid4().hex}
        parts = [json.dumps({"alg": "HS256", "typ": "JWT"}), json.dumps(claims), "signature"]
        token = ".".join(base64.urlsafe_b64encode(part.encode()).decode().rstrip("=") for part in parts)
        self.tokens[token] = claims["exp"]
        return token

    def answer(self, endpoint, request, authorization):
        kind, _, proof = authorization.partition(" ")
        has_keys = kind == "Basic" and base64.b64decode(proof).decode() == f"{ACCESS_KEY}:{SECRET_KEY}"
        if not (has_keys and endpoint == "auth.login") and self.tokens.get(proof, 0) < time.time():
            raise Refusal(401, "Unauthorized (invalid credentials)")
        self.before.get(endpoint, lambda _: None)(request)
        service, _, action = endpoint.partition(".")
        with self._lock:
            if service == "tasks" and action in _STATUS_AFTER:
                self.tasks[request["task"]]["status"] = _STATUS_AFTER[action]
                return {"updated": 1}
            handler = getattr(self, f"_{service}_{action}", None)
            if handler is None:
                raise Refusal(404, f"Unable to find endpoint for name {endpoint}")
            return json.loads(json.dumps(handler(request)))

    def _auth_login(self, request):
        return {"token": self.issue_token()}

    def _queues_get_all(self, request):
        found = [queue for queue in self.queues.values() if re.search(request.get("name", ""), queue["name"])]
        return {"queues": [queue for queue in found if queue["id"] in request.get("id", [queue["id"]])]}

    def _queues_create(self, request):
        if request["name"] in self.queues:
            raise Refusal(400, "Value combination already exists")
        return {"id": self.queue(request["name"])["id"]}

    def _queues_get_next_task(self, request):
        queue = next((queue for queue in self.queues.values() if queue["id"] == request["queue"]), None)
        if queue is None:
            raise Refusal(400, "Invalid queue id")
        return {"entry": queue["entries"].pop(0)} if queue["entries"] else {}

    def _workers_get_all(self, request):
        return {"workers": list(self.workers.values())}

    def _workers_register(self, request):
        queues = [{"id": queue_id} for queue_id in request.get("queues") or ()]
        self.workers[request["worker"]] = {"id": request["worker"], "queues": queues}
        return {}

    def _workers_status_report(self, request):
        self._workers_register(request)
        if request.get("task"):
            self.workers[request["worker"]]["task"] = {"id": request["task"]}
            self.tasks[request["task"]]["last_worker"] = request["worker"]
        return {}

    def _workers_unregister(self, request):
        if self.workers.pop(request["worker"], None) is None:
            raise Refusal(400, "Worker is not registered")
        return {}

    def _workers_get_runtime_properties(self, request):
        return {"runtime_properties": []}

    def _task(self, task_id):
        return {key: value for key, value in self.tasks[task_id].items() if key != "log"}

    def _tasks_get_all(self, request):
        return {"tasks": [self._task(task_id) for task_id in request["id"]]}

    def _tasks_get_by_id(self, request):
        return {"task": self._task(request["task"])}

    def _tasks_edit(self, request):
        return {"updated": 1}

    _tasks_update = _tasks_ping = _tasks_set_requirements = _tasks_edit

    def _events_add_batch(self, request):
        for event in request:
            self.tasks[event["task"]]["log"].append(event.get("msg", ""))
        return {"added": len(request), "errors": 0}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        stand_in, endpoint = self.server.stand_in, urlsplit(self.path).path.rpartition("/")[2]
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        is_batch = endpoint.endswith("_batch")
        request = [json.loads(line) for line in body.splitlines()] if is_batch else json.loads(body or "{}")
        stand_in.calls.append((endpoint, request))
        status, message, data = 200, "OK", {}
        if (outage := stand_in.outage) == "hang-up":
            return
        try:
            if isinstance(outage, int):
                raise Refusal(outage, "Service unavailable")
            if not outage:
                data = stand_in.answer(endpoint, request, self.headers.get("Authorization", ""))
        except Refusal as refusal:
            status, message = refusal.args
        versions = {"name": endpoint, "requested_version": API_VERSION, "actual_version": "1.0"}
        result = {"result_code": status, "result_subcode": 0, "result_msg": message, "error_stack": ""}
        meta = {"id": "call", "trx": "call", "endpoint": versions, **result}
        reply = b"<html>" if outage == "garbage" else json.dumps({"meta": meta, "data": data}).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST

    def log_message(self, *_):
        pass
