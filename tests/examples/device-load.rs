//! One end of a load on `Device`, for `tests/compare-device`: device-load OWN [PEER LOAD SIZE COUNT]
//!
//! The client prints microseconds for each round trip of `send`, or for each `write` or `read`.

use std::collections::VecDeque;
use std::error::Error;
use std::time::Instant;

use rdma_cep::device::Link;
use rdma_cep::stack::{Access, Remote, Work};
use rdma_cep::{AcceptParams, ConnectParams, Device};

const PORT: u16 = 7471;
/// As many as perftest keeps under way by default.
const DEPTH: usize = 128;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().collect();
    let own = arguments.get(1).ok_or("give this end's address")?.parse()?;
    let device = Device::open(own)?;
    let [_, _, peer, load, size, count] = &arguments[..] else {
        let region =
            device.register(vec![1; 1 << 20], Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        let listener = device.listen((own, PORT).into())?;
        let key = region.key().to_be_bytes();
        let link =
            listener.request().wait()?.accept(&AcceptParams::default().pdata(&key)).wait()?;
        while let Ok(message) = link.receive().wait() {
            drop(link.send(message.data));
        }
        return Ok(());
    };
    let peer: std::net::IpAddr = peer.parse()?;
    let link = device.connect((peer, PORT).into(), &ConnectParams::default()).wait()?;
    let (data, count, start) = (vec![1; size.parse()?], count.parse()?, Instant::now());
    let key = u32::from_be_bytes(*link.pdata().data().first_chunk().ok_or("no key")?);
    let (remote, len) = (Remote { address: 0, key }, data.len() as u32);
    match &**load {
        "send" => round_trips(&link, &data, count)?,
        "write" => stream(&link, count, || Work::Write {
            to: remote,
            data: data.clone(),
            immediate: None,
        })?,
        _ => stream(&link, count, || Work::Read { from: remote, len })?,
    }
    println!("{}", start.elapsed().as_secs_f64() * 1e6 / count as f64);
    Ok(())
}

fn round_trips(link: &Link, data: &[u8], count: usize) -> Result<(), rdma_cep::Error> {
    for _ in 0..count {
        drop(link.send(data));
        assert_eq!(link.receive().wait()?.data.len(), data.len());
    }
    Ok(())
}

fn stream(link: &Link, count: usize, work: impl Fn() -> Work) -> Result<(), rdma_cep::Error> {
    let mut under_way = VecDeque::new();
    for _ in 0..count {
        under_way.push_back(link.post(work()));
        if under_way.len() == DEPTH {
            under_way.pop_front().expect("it is full").wait()?;
        }
    }
    under_way.into_iter().try_for_each(|work| work.wait().map(drop))
}
