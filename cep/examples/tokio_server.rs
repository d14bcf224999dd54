//! Accepts every request, with a task for each connection, until Ctrl-C.
//!
//! `cargo run -p rdma-cep --features tokio --example tokio_server -- 127.0.0.1:7471`

use std::net::SocketAddr;
use std::time::Duration;

use rdma_cep::transport::Udp;
use rdma_cep::{AcceptParams, Config, Endpoint, Error, Qpn, Request};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address: SocketAddr =
        std::env::args().nth(1).ok_or("usage: tokio_server IP:PORT")?.parse()?;
    let endpoint = Endpoint::on_tokio(Udp::bind(address.ip())?, Config::default())?;
    let listener = endpoint.listen(address)?;
    println!("listening on {}", listener.local_addr());

    // A real server would create a QP for each request, and offer its number.
    for qpn in (0x100..).map(Qpn::masked) {
        let request = tokio::select! {
            request = listener.request() => request?,
            _ = tokio::signal::ctrl_c() => break,
        };
        tokio::spawn(async move {
            if let Err(error) = serve(request, qpn).await {
                eprintln!("{error}");
            }
        });
    }
    Ok(endpoint.shutdown(Duration::from_secs(5)).await?)
}

async fn serve(request: Request, qpn: Qpn) -> Result<(), Error> {
    let connection = request.accept(&AcceptParams::new(qpn).pdata(b"welcome")).await?;
    println!("{} connected", connection.peer_addr());
    println!("{} {}", connection.peer_addr(), connection.disconnected().await?);
    Ok(())
}
