"""Boots the firmware in QEMU, and joins its serial line to a TUN device: boot.py IMAGE OWN_IP PEER_IP."""

import fcntl
import os
import select
import socket
import struct
import subprocess
import sys
import tempfile

END, ESCAPE = b"\xc0", b"\xdb"
TUNSETIFF, IFF_TUN_WITHOUT_INFO = 0x400454CA, 0x1001


def open_tun(board_ip: str) -> int:
    tun = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tun, TUNSETIFF, struct.pack("16sH22x", b"board0", IFF_TUN_WITHOUT_INFO))
    script = f"link set board0 up\nroute add {board_ip} dev board0"
    subprocess.run(["ip", "-batch", "-"], input=script, text=True, check=True)
    return tun


def carry(tun: int, line: socket.socket) -> None:
    """Until QEMU ends."""
    pending = b""
    while True:
        if tun in select.select([tun, line.fileno()], [], [])[0]:
            packet = os.read(tun, 2048)
            line.sendall(packet.replace(ESCAPE, ESCAPE + b"\xdd").replace(END, ESCAPE + b"\xdc") + END)
        elif more := line.recv(4096):
            *frames, pending = (pending + more).split(END)
            for frame in frames:
                os.write(tun, frame.replace(ESCAPE + b"\xdc", END).replace(ESCAPE + b"\xdd", ESCAPE))
        else:
            return


def main(image: str, own_ip: str, peer_ip: str) -> None:
    tun, (ours, theirs) = open_tun(own_ip), socket.socketpair()
    with tempfile.NamedTemporaryFile() as settings:
        settings.write(os.urandom(16) + socket.inet_aton(own_ip) + socket.inet_aton(peer_ip))
        settings.flush()
        qemu = "timeout 120 qemu-system-arm -M mps2-an386 -display none -monitor none -no-reboot"
        qemu += f" -chardev socket,id=link,fd={theirs.fileno()} -serial stdio -serial chardev:link"
        qemu += f" -device loader,file={settings.name},addr=0x21000000,force-raw=on"
        command = [*qemu.split(), "-kernel", image]
        with subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL):
            theirs.close()
            try:
                carry(tun, ours)
            except ConnectionError:
                pass  # QEMU ended with a packet unread.


if __name__ == "__main__":
    main(*sys.argv[1:])
