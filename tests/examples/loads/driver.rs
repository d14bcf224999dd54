//! A listener on a `Driver`.

use rdma_cep::mad::{Kind, ServiceId};
use rdma_cep::transport::UdpOptions;
use rdma_cep::{AcceptParams, Config, Driver, EventKind, ListenParams};
use rdma_cep_tests::cycles::full;

use crate::ends::{listener_address, qpn};

pub(crate) fn serve() -> ! {
    let udp = UdpOptions::new().buffer_for(2048).bind(listener_address().ip()).unwrap();
    let mut config = Config::default();
    config.backlog = 2048;
    let mut driver = Driver::new(udp, config).unwrap();
    driver.manager_mut().listen(&ListenParams::new(ServiceId::tcp(1))).unwrap();
    println!("listening");
    loop {
        driver.turn(None).unwrap();
        let (now, manager) = (driver.now(), driver.manager_mut());
        while let Some(event) = manager.poll_event() {
            match event.kind {
                EventKind::Request => {
                    let params = AcceptParams::new(qpn()).pdata(full(Kind::Rep));
                    manager.accept(now, event.cid, &params).unwrap()
                }
                EventKind::Ended(_) => {
                    manager.disconnect(now, event.cid, full(Kind::Drep)).unwrap();
                    manager.destroy(now, event.cid).unwrap()
                }
                _ => {}
            }
        }
    }
}
