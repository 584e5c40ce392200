import asyncio

import asyncssh

from tidemill.links import ssh

MIB = 1 << 20


def test_a_slow_reader_holds_a_fast_sender_back():
    sent = 0

    class Server(asyncssh.SSHServer):
        def begin_auth(self, username):
            return False

    async def send(process):
        nonlocal sent
        for _ in range(64):
            process.stdout.write(bytes(MIB))
            await process.stdout.drain()
            sent += MIB
        process.exit(0)

    async def most_ahead():
        keys = [asyncssh.generate_private_key("ssh-ed25519")]
        options = {"server_factory": Server, "server_host_keys": keys, "process_factory": send}
        alone = {"known_hosts": None, "config": None, "client_keys": None, "agent_path": None}
        async with (
            asyncssh.listen("127.0.0.1", 0, encoding=None, **options) as server,
            asyncssh.connect("127.0.0.1", server.get_port(), username="ada", **alone) as connection,
        ):
            process = await connection.create_process(encoding=None, window=MIB)
            pipe, read, ahead = ssh._Pipe(process.stdout, process.stdin), 0, 0
            while data := await pipe.read(MIB // 4):
                read += len(data)
                ahead = max(ahead, sent - read)
                await asyncio.sleep(0.01 if read < 16 * MIB else 0)
            assert read == 64 * MIB
            return ahead

    assert asyncio.run(most_ahead()) < 8 * MIB
