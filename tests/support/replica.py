"""Faults in time for a PythonHttps: listings from a replica, and pushes that land late."""

import copy
import socket
import threading


class Replica:
    """Serves as the server's `fault`. It lists refs as they were before the last push."""

    def __init__(self, server, readings=0):
        # How many listings after each push are stale.
        self.readings = readings
        self.pushes = 0
        self._stale = {}
        server.fault = self.serve

    def serve(self, request):
        repo = request.path.split("/")[1]
        if request.command == "POST" and request.path.endswith("/git-receive-pack"):
            self.pushes += 1
            listing = copy.copy(request)
            listing.command, listing.path = "GET", f"/{repo}/info/refs?service=git-receive-pack"
            self._stale[repo] = [listing.run_git(b""), self.readings]
        elif request.path.endswith("=git-receive-pack") and self._stale.get(repo, [0, 0])[1] > 0:
            self._stale[repo][1] -= 1
            return request.answer(*self._stale[repo][0])
        return False

    def lag_again(self, readings):
        """Another replica answers, which has not caught up."""
        for entry in self._stale.values():
            entry[1] = readings


class LateLanding:
    """Serves as the server's `fault`. It takes pushes without an answer, and keeps them."""

    def __init__(self, server, pushes=1):
        self.to_take = pushes
        self.waiting = []
        self._lock = threading.Lock()
        server.fault = self.serve

    def serve(self, request):
        with self._lock:
            if not (self.to_take and request.path.endswith("/git-receive-pack")):
                return False
            self.to_take -= 1
        self.waiting.append((copy.copy(request), request.read_body()))
        request.close_connection = True
        request.connection.shutdown(socket.SHUT_RDWR)
        return True

    def land(self):
        with self._lock:
            waiting, self.waiting = self.waiting, []
        for request, body in waiting:
            request.run_git(body)
