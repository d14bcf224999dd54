//! The one recording of all that the network carries. If it cannot be written, it ends and the network goes on.

use std::fs::File;
use std::io::{self, BufWriter};
use std::time::SystemTime;

use rdma_cep::mad::roce::{self, DataPacket, Flow};
use rdma_cep::mad::{Datagram, Route};
use rdma_cep::transport::{Recorder, Transport};

/// The UDP source port of packets that never pass a socket. It is the first that adapters use.
const SIMULATED_PORT: u16 = 0xc000;

#[derive(Default)]
pub(crate) struct Recording {
    recorder: Option<Recorder<BufWriter<File>>>,
    is_infiniband: bool,
    packet: Vec<u8>,
    /// Why the recording has ended early.
    pub(crate) failure: Option<io::Error>,
    is_told: bool,
}

impl Recording {
    pub(crate) fn start(file: BufWriter<File>, is_infiniband: bool) -> io::Result<Self> {
        let start = if is_infiniband { Recorder::infiniband } else { Recorder::new };
        Ok(Self { recorder: Some(start(file)?), is_infiniband, ..Self::default() })
    }

    pub(crate) fn is_on(&self) -> bool {
        self.recorder.is_some()
    }

    fn write(
        &mut self,
        write: impl FnOnce(&mut Recorder<BufWriter<File>>, SystemTime) -> io::Result<()>,
    ) {
        if let Some(Err(error)) =
            self.recorder.as_mut().map(|recorder| write(recorder, SystemTime::now()))
        {
            (self.recorder, self.failure) = (None, Some(error));
        }
    }

    /// Records a MAD, whose route is as its sender sees it.
    pub(super) fn mad(&mut self, sent: &Datagram) {
        self.write(|recorder, now| recorder.sent(now, sent.route(), sent.mad()));
    }

    /// Records the MADs that have just crossed `wire`: its own packets if it has them, and otherwise `mads`.
    pub(crate) fn crossed(
        &mut self,
        wire: &mut dyn Transport,
        mads: impl Iterator<Item = Datagram>,
    ) {
        // A wire that has been asked for its packets keeps them until it is asked again.
        if !self.is_on() && self.failure.is_none() {
            return;
        }
        match (!self.is_infiniband).then(|| wire.take_packets()).flatten() {
            Some(packets) => self
                .write(|recorder, now| packets.iter().try_for_each(|it| recorder.packet(now, it))),
            None => {
                for mad in mads {
                    self.mad(&mad);
                }
            }
        }
    }

    /// Records a QP's packet, whose route is as its recipient sees it.
    pub(super) fn data(
        &mut self,
        route: &Route,
        source_port: Option<u16>,
        packet: &DataPacket<'_>,
    ) {
        let Some(Ok(flow)) = self.is_on().then(|| {
            Flow::along(&route.reversed(), source_port.unwrap_or(SIMULATED_PORT), roce::PORT)
        }) else {
            return;
        };
        let mut whole = std::mem::take(&mut self.packet);
        whole.clear();
        // With a hop limit of 0, the host chooses.
        let flow = if route.hop_limit == 0 { flow } else { flow.with_hop_limit(route.hop_limit) };
        flow.write_data(packet, &mut whole);
        self.write(|recorder, now| recorder.packet(now, &whole));
        self.packet = whole;
    }

    /// Gives the failure, the first time that it is asked for.
    pub(crate) fn take_news(&mut self) -> Option<String> {
        let failure = self.failure.as_ref()?;
        (!std::mem::replace(&mut self.is_told, true)).then(|| failure.to_string())
    }

    pub(crate) fn flush(&mut self) {
        self.write(|recorder, _| recorder.flush());
    }
}
