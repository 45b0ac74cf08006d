"""Mosec answering with the JSON that it is sent. WORKERS comes from the environment."""

import os

import mosec


class Echo(mosec.Worker):
    def forward(self, data: dict) -> dict:
        return data


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Echo, num=int(os.environ["WORKERS"]))
    server.run()
