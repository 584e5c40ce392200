import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from tidemill.protocol.channel import Channel


def test_a_cancel_that_comes_just_as_a_send_ends_is_not_lost():
    async def main():
        writer = Mock(drain=AsyncMock(side_effect=lambda: sending.cancel()))
        sending = asyncio.ensure_future(Channel(Mock(), writer, stall_s=5).send_encoded(b"x"))
        with pytest.raises(asyncio.CancelledError):
            await sending

    asyncio.run(main())
