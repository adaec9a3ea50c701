//! What can stand between a client and its server.

use std::process::Command;
use std::time::Duration;

use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::run;

/// Forwards to the first of the ports that accepts, while the switch is on, and otherwise goes silent like a cut cable.
pub async fn link(ports: Vec<u16>) -> (String, watch::Sender<bool>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, (switch, state)) = (format!("nats://{}", listener.local_addr().unwrap()), watch::channel(true));
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let (mut state, ports) = (state.clone(), ports.clone());
            tokio::spawn(async move {
                state.wait_for(|on| *on).await.ok()?;
                let addresses: Vec<std::net::SocketAddr> =
                    ports.iter().map(|port| ([127, 0, 0, 1], *port).into()).collect();
                let mut far = TcpStream::connect(&addresses[..]).await.ok()?;
                tokio::select! {
                    _ = tokio::io::copy_bidirectional(&mut near, &mut far) => return None,
                    _ = state.wait_for(|on| !*on) => {}
                }
                state.wait_for(|on| *on).await.ok().map(drop)
            });
        }
    });
    (url, switch)
}

/// Forwards to the port, with this delay in each direction.
pub async fn slow_link(port: u16, delay: Duration) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("nats://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((near, _)) = listener.accept().await {
            let far = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            let [near, far] = [near, far].map(|socket| {
                socket.set_nodelay(true).unwrap();
                socket.into_split()
            });
            tokio::spawn(delay_bytes(near.0, far.1, delay));
            tokio::spawn(delay_bytes(far.0, near.1, delay));
        }
    });
    url
}

async fn delay_bytes(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, delay: Duration) {
    let (sender, mut pieces) = tokio::sync::mpsc::unbounded_channel();
    let read = async move {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(count @ 1..) = from.read(&mut buffer).await {
            let _ = sender.send((tokio::time::Instant::now() + delay, buffer[..count].to_vec()));
        }
    };
    let write = async {
        while let Some((due, piece)) = pieces.recv().await {
            tokio::time::sleep_until(due).await;
            let _ = to.write_all(&piece).await;
        }
    };
    tokio::join!(read, write);
}

/// `NAME.pem` and `NAME.key` for `ca`, for a `server` and a `client` that it signed, and for a `stranger`.
pub fn certificates() -> TempDir {
    let folder = TempDir::new().unwrap();
    let leaf =
        "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
    for (name, extra) in [("ca", ""), ("stranger", ""), ("server", leaf), ("client", leaf)] {
        let arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem {extra}"
        );
        let (worked, _, errors) =
            run(Command::new("openssl").args(arguments.split_whitespace()).current_dir(&folder));
        assert!(worked, "{errors}");
    }
    folder
}
