"""Faults for a PythonHttps: stale readings from a replica, and pushes that land late."""

import copy
import socket
import threading


class Replica:
    """Makes the server list a target's refs as they were before the last push."""

    def __init__(self, server, readings=0):
        # How many readings after each push are stale.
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
        """Makes the next readings stale again, as if a slower replica answered."""
        for entry in self._stale.values():
            entry[1] = readings


class LateLanding:
    """Makes the server hang up on pushes, and apply them only when `land` is called."""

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
