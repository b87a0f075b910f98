"""A loopback TCP proxy that cuts connections, stalls them and drops replies."""

import contextlib
import socket
import threading


class Proxy:
    def __init__(self, port, target_port):
        self.address = f"127.0.0.1:{port}"
        self._target = ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", port))
        self._sockets = set()
        self._flowing = threading.Event()
        self._flowing.set()
        self._dropping = False
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Break every connection. New ones work."""
        for each in list(self._sockets):
            hang_up(each)

    def stall(self):
        """Pass nothing on, not even the end of a connection, until `heal`."""
        self._flowing.clear()

    def drop_replies(self):
        """Pass requests on, and throw away what comes back, until `heal`."""
        self._dropping = True

    def heal(self):
        if self._dropping:  # a connection with a hole in it can't go on
            self.cut()
        self._dropping = False
        self._flowing.set()

    def close(self):
        hang_up(self._listener)
        self._listener.close()
        self.cut()
        self._flowing.set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(self._target) as shard:
            self._sockets.update((client, shard))
            replies = threading.Thread(target=self._pump, args=[shard, client, True], daemon=True)
            replies.start()
            self._pump(client, shard, False)
            replies.join()
            self._sockets.difference_update((client, shard))

    def _pump(self, source, sink, replies):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            holed = False
            while data := source.recv(1 << 18):
                self._flowing.wait()
                if replies and self._dropping:
                    holed = True
                elif holed:
                    break
                else:
                    sink.sendall(data)
        self._flowing.wait()
        hang_up(source)
        hang_up(sink)


def hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
