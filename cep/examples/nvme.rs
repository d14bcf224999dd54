//! An NVMe over Fabrics initiator, with no RDMA device and no root. It **overwrites** block 0 of
//! namespace 1 with your text, and reads it back.
//!
//! `cargo run -p rdma-cep --features stack --example nvme -- 192.0.2.2:4420 nqn.2026-01.test:lab hello`

use std::net::{Ipv6Addr, SocketAddr};

use anyhow::{Result, bail, ensure};
use rdma_cep::{ConnectParams, Device, device::Link, stack::Access};

const HOST_NQN: &str = "nqn.2026-01.test:rdma-cep";
/// One less than the entries of each queue.
const QUEUE_SIZE: u16 = 31;
const FABRICS: u8 = 0x7f;
const WRITE: u8 = 1;
const READ: u8 = 2;
const IDENTIFY: u8 = 6;
/// The field of a command that names namespace 1.
const NAMESPACE: (usize, &[u8]) = (4, &[1]);

/// `len` zeros, with each field at its offset.
fn layout(len: usize, fields: &[(usize, &[u8])]) -> Vec<u8> {
    let mut bytes = vec![0; len];
    for (offset, field) in fields {
        bytes[*offset..][..field.len()].copy_from_slice(field);
    }
    bytes
}

struct Queue<'a> {
    device: &'a Device,
    link: Link,
}

impl<'a> Queue<'a> {
    /// Connects queue `id` of a controller, and gives the controller's ID. 0xffff asks for a new one.
    fn connect(
        device: &'a Device,
        target: SocketAddr,
        nqn: &str,
        id: u16,
        controller: u16,
    ) -> Result<(Self, u16)> {
        let [id, size, entries, controller] =
            [id, QUEUE_SIZE, QUEUE_SIZE + 1, controller].map(u16::to_le_bytes);
        let offer = layout(32, &[(2, &id), (4, &entries), (6, &size), (8, &controller)]);
        let link = device.connect(target, &ConnectParams::default().pdata(&offer)).wait()?;
        let queue = Self { device, link };
        let names =
            [(0, &[1][..]), (16, &controller), (256, nqn.as_bytes()), (512, HOST_NQN.as_bytes())];
        let (result, _) =
            queue.command(FABRICS, &[(4, &[1]), (42, &id), (44, &size)], layout(1024, &names))?;
        Ok((queue, result as u16))
    }

    /// Carries out a command, and gives the first word of its completion, and its data as it is then.
    fn command(
        &self,
        opcode: u8,
        fields: &[(usize, &[u8])],
        data: Vec<u8>,
    ) -> Result<(u32, Vec<u8>)> {
        let region = self.device.register(data, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        // The command names its data as a keyed block, which the target reads or writes itself.
        let (len, key) = ((region.size() as u32).to_le_bytes(), region.key().to_le_bytes());
        let header = [(0, &[opcode, 0x40][..]), (32, &len[..3]), (35, &key), (39, &[0x40])];
        self.link.send(layout(64, &[&header, fields].concat())).wait()?;
        let completion = self.link.receive().wait()?.data;
        let [a, b, c, d, .., low, high] = completion[..] else { bail!("the completion is short") };
        let status = u16::from_le_bytes([low, high]) >> 1 & 0x7ff;
        ensure!(status == 0, "the command {opcode:#x} has failed with status {status:#x}");
        Ok((u32::from_le_bytes([a, b, c, d]), region.read(0..region.size())?))
    }
}

fn main() -> Result<()> {
    let [_, target, nqn, text] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("give the target's ADDR:PORT, the subsystem's NQN and a text");
    };
    let (device, target) = (Device::open(Ipv6Addr::UNSPECIFIED.into())?, target.parse()?);

    ensure!(
        nqn.len() <= 223 && text.len() <= 512,
        "an NQN has at most 223 bytes, and the text 512"
    );
    let (admin, controller) = Queue::connect(&device, target, nqn, 0, 0xffff)?;
    // This sets the property CC: it enables the controller, with commands of 64 bytes and completions of 16.
    admin.command(FABRICS, &[(44, &[0x14]), (48, &0x46_0001u32.to_le_bytes())], Vec::new())?;
    let (_, namespace) = admin.command(IDENTIFY, &[NAMESPACE], vec![0; 4096])?;
    let format = usize::from(namespace[26] & 0xf);
    let block_size = 1 << namespace[130 + 4 * format].clamp(9, 16);

    let (io, _) = Queue::connect(&device, target, nqn, 1, controller)?;
    io.command(WRITE, &[NAMESPACE], layout(block_size, &[(0, text.as_bytes())]))?;
    let (_, block) = io.command(READ, &[NAMESPACE], vec![0; block_size])?;
    let text = String::from_utf8_lossy(&block);
    println!("block 0 has {block_size} bytes: {}", text.trim_end_matches('\0'));
    Ok(())
}
