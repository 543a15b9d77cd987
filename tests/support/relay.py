"""A TCP relay on loopback that counts connections and injects faults."""

import contextlib
import select
import socket
import threading


class Relay:
    """Passes connections on to `to_port`. Without one, it accepts them and stays silent."""

    def __init__(self, to_port=None, address="127.0.0.1"):
        self.to_port = to_port
        self.connections = 0
        # The most connections that clients have had open at one time.
        self.peak_connections = 0
        self.bytes_passed = 0
        # The part of bytes_passed that came from clients.
        self.bytes_sent = 0
        # Cut all connections once this many more bytes have passed, in either direction.
        self.cut_after = None
        self._open, self._swallowed = set(), set()
        self._lock = threading.Lock()
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family, backlog=256)
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def open_connections(self):
        return len(self._open)

    def cut(self):
        for connection in list(self._open):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def swallow(self):
        """Silently drops all data on the open connections, like a firewall that forgot them."""
        self._swallowed = set(self._open)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self.connections += 1
                self._open.add(near)
                self.peak_connections = max(self.peak_connections, self._count_unclosed())
                if self.to_port:
                    threading.Thread(target=self._join, args=[near], daemon=True).start()

    def _count_unclosed(self):
        """Asks the kernel which clients have not hung up, since `_open` learns that late."""
        hang_ups, watched = select.poll(), 0
        for connection in list(self._open):
            if (descriptor := connection.fileno()) >= 0:
                hang_ups.register(descriptor, select.POLLRDHUP)
                watched += 1
        return watched - len(hang_ups.poll(0))

    def _join(self, near):
        with near, socket.create_connection(("127.0.0.1", self.to_port)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = threading.Thread(target=self._pump, args=[far, near], daemon=True)
            back.start()
            self._pump(near, far, from_client=True)
            back.join()
            self._open.discard(near)

    def _pump(self, source, sink, from_client=False):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if source in self._swallowed:
                    continue
                allowed = self._allowance(len(data))
                if from_client:
                    self.bytes_sent += allowed
                sink.sendall(data[:allowed])
                if allowed < len(data):
                    self.cut()
                    break
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _allowance(self, size):
        with self._lock:
            self.bytes_passed += size
            if (left := self.cut_after) is None:
                return size
            self.cut_after = left - size if size <= left else None
            return min(size, left)
