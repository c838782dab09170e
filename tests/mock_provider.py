"""A service on the loopback interface that records when each request arrives."""

import http.client
import os
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockProvider(ThreadingHTTPServer):
    """It answers the next requests with a 429 for each function in `retry_after_builders`."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.arrivals, self.retry_after_builders = [], []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def list_arrival_times(self):
        return sorted(arrival_time for arrival_time, _ in self.arrivals)

    def get_peak_count(self):
        """Return the most arrivals in any second."""
        times = self.list_arrival_times()
        return max(sum(0 <= other - start < 1 for other in times) for start in times)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.arrivals.append((time.time(), int(self.path.strip("/"))))
        builders = self.server.retry_after_builders
        retry_after = builders.pop()() if builders else None
        self.send_response(429 if retry_after else 200)
        self.send_header("Retry-After", retry_after or "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def send(message_id):
    """Call the provider at the port in PROVIDER_PORT. This module is the recipes' `provider`."""
    with closing(
        http.client.HTTPConnection("127.0.0.1", int(os.environ["PROVIDER_PORT"]))
    ) as connection:
        connection.request("GET", f"/{message_id}")
        return connection.getresponse()
