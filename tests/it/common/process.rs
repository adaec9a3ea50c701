//! Servers and workers as child processes, which end with the test.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;

use tempfile::{NamedTempFile, TempDir};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{eventually, until};

pub struct Process {
    child: Child,
    log: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let child = command.stdin(Stdio::null()).stderr(log.reopen().unwrap()).spawn();
        Self {
            child: child.unwrap_or_else(|error| {
                panic!("cannot run {command:?} ({error}); scripts/setup installs it")
            }),
            log,
        }
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    /// Waits for `text` in the log, and returns the rest of its line.
    pub async fn logs(&mut self, text: &str) -> String {
        eventually(text, async || {
            let ended = self.child.try_wait().unwrap();
            let rest =
                self.log().split_once(text).and_then(|(_, rest)| Some(rest.split_once('\n')?.0.to_owned()));
            assert!(rest.is_some() || ended.is_none(), "it ended without logging {text:?}");
            rest
        })
        .await
    }

    pub fn signal(&self, name: &str) {
        assert!(
            Command::new("sh")
                .arg("-c")
                .arg(format!("kill -{name} {}", self.child.id()))
                .status()
                .unwrap()
                .success()
        );
    }

    /// Returns once every thread has stopped, which under load can be well after the signal was sent.
    pub async fn pause(&self) {
        self.signal("STOP");
        let is_stopped = |thread: std::fs::DirEntry| {
            let status = std::fs::read_to_string(thread.path().join("status"));
            status.map_or(true, |status| status.contains("State:\tT"))
        };
        let threads = format!("/proc/{}/task", self.child.id());
        until("the process to stop", async || std::fs::read_dir(&threads).unwrap().flatten().all(is_stopped))
            .await
    }

    pub fn resume(&self) {
        self.signal("CONT");
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub async fn ended(&mut self) -> ExitStatus {
        eventually("the process to end", async || self.child.try_wait().unwrap()).await
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn proc_file(&self, name: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{name}", self.child.id())).unwrap()
    }

    /// The bytes of the open files that have no name.
    pub fn temporary_bytes(&self) -> u64 {
        let open = std::fs::read_dir(format!("/proc/{}/fd", self.child.id())).unwrap().flatten();
        // In a container's overlay file system, their count of links is not 0.
        let is_unnamed = |file: &std::path::PathBuf| {
            file.read_link().is_ok_and(|name| name.to_string_lossy().ends_with(" (deleted)"))
        };
        let unnamed = open.map(|file| file.path()).filter(is_unnamed).filter_map(|file| file.metadata().ok());
        unnamed.map(|file| (file.ino(), file.len())).collect::<HashMap<_, _>>().values().sum()
    }

    /// `VmRSS` for now, or `VmHWM` for the peak.
    pub fn megabytes(&self, field: &str) -> f64 {
        let status = self.proc_file("status");
        status.split_once(field).unwrap().1.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap()
            * 1024.0
            / 1e6
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().filter(|line| !line.contains("[INF]")).collect();
            eprintln!("--- the end of a log\n{}", lines[lines.len().saturating_sub(12)..].join("\n"));
        }
    }
}

pub fn free_port() -> u16 {
    // Below the range from which the system hands out ports, so that no client takes it meanwhile.
    std::iter::repeat_with(|| fastrand::u16(10_000..30_000))
        .find(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

pub struct Nats {
    pub process: Process,
    pub port: u16,
    pub folder: TempDir,
}

impl Nats {
    pub async fn plain() -> Self {
        Self::start("").await
    }

    pub async fn jetstream() -> Self {
        Self::start("jetstream {}").await
    }

    pub async fn start(config: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let port = free_port();
        let config =
            config.replacen("jetstream {", &format!("jetstream {{ store_dir: {:?}\n", folder.path()), 1);
        std::fs::write(folder.path().join("nats.conf"), config + "\n").unwrap();
        Self { process: Self::launch(&folder, port).await, port, folder }
    }

    /// A server with the users of a file like `config/nats-server.conf`.
    pub async fn guarded(config: &str) -> Self {
        Self::start(&format!("WORKER_PASSWORD: w\nCALLER_PASSWORD: c\n{config}")).await
    }

    /// The hub has JetStream in the domain `hub`, and the leaf is `guarded`, as docs/deployment.md says to change that.
    pub async fn hub_and_leaf(extra: &str) -> (Self, Self) {
        let port = free_port();
        let listen = format!("leafnodes {{ listen: \"127.0.0.1:{port}\" }}");
        let hub = Self::start(&format!("jetstream {{ domain: hub }}\n{listen}\n{extra}")).await;
        let permissions = super::PERMISSIONS
            .replace("jetstream {}", "")
            .replace("\"$JS.API.", "\"$JS.hub.API.")
            .replace("\"$KV.", "\"$JS.hub.API.$KV.");
        let remote = format!("leafnodes {{ remotes: [{{ url: \"nats://127.0.0.1:{port}\" }}] }}");
        let mut leaf = Self::guarded(&format!("{permissions}\n{remote}\n{extra}")).await;
        leaf.process.logs("Leafnode connection created").await;
        (hub, leaf)
    }

    pub async fn cluster(extra: &str) -> Vec<Self> {
        let ports = [(); 3].map(|()| free_port());
        let routes = ports.map(|port| format!("\"nats://127.0.0.1:{port}\"")).join(", ");
        let mut nodes = Vec::new();
        for (index, port) in ports.iter().enumerate() {
            let cluster = format!(
                "cluster {{ name: test, listen: \"127.0.0.1:{port}\", routes: [{routes}], {extra} }}"
            );
            nodes.push(Self::start(&format!("server_name: n{index}\njetstream {{}}\n{cluster}")).await);
        }
        nodes
    }

    async fn launch(folder: &TempDir, port: u16) -> Process {
        let debian = "/usr/sbin/nats-server";
        let usual = if Path::new(debian).exists() { debian } else { "nats-server" };
        let mut command = Command::new(std::env::var("NATS_SERVER").as_deref().unwrap_or(usual));
        let mut process = Process::spawn(
            command
                .args(["-a", "127.0.0.1", "-p", &port.to_string(), "-c"])
                .arg(folder.path().join("nats.conf")),
        );
        process.logs("Server is ready").await;
        process
    }

    /// Restarts with the same port and data.
    pub async fn restart(&mut self) {
        self.process.kill();
        self.process = Self::launch(&self.folder, self.port).await;
    }

    /// Restarts with the same port, and the data in a gzipped tar file or none.
    pub async fn restart_with(&mut self, archive: Option<&Path>) {
        self.process.kill();
        std::fs::remove_dir_all(self.folder.path().join("jetstream")).unwrap();
        if let Some(archive) = archive {
            assert!(run(Command::new("tar").arg("xzf").arg(archive).current_dir(&self.folder)).0);
        }
        self.restart().await;
    }

    /// Prints `skipped` if the server is older.
    pub fn is_at_least(&self, wanted: (u32, u32)) -> bool {
        let log = self.process.log();
        let mut parts = log.split_once("Version:").unwrap().1.trim_start().split('.').map(str::parse::<u32>);
        let holds = (parts.next().unwrap().unwrap(), parts.next().unwrap().unwrap()) >= wanted;
        if !holds {
            println!("skipped what needs nats-server {wanted:?}");
        }
        holds
    }

    /// Logs in to a `guarded` server as `caller`.
    pub async fn caller(&self) -> async_nats::Client {
        let options = async_nats::ConnectOptions::with_user_and_password("caller".into(), "c".into());
        options.request_timeout(Some(super::PATIENCE)).connect(self.url()).await.unwrap()
    }

    pub fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
    }

    pub async fn client(&self) -> async_nats::Client {
        async_nats::ConnectOptions::new()
            .request_timeout(Some(super::PATIENCE))
            .connect(self.url())
            .await
            .unwrap()
    }
}

pub static VOICE_MODEL: LazyLock<String> = LazyLock::new(|| {
    run(&mut Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/voice-model"))).1.trim().to_owned()
});

/// The binary with `key=value` settings, apart from whatever this user has set.
pub fn command(settings: &[&str]) -> Command {
    command_of(
        std::env::var("WHISPERQ_BINARY").as_deref().unwrap_or(env!("CARGO_BIN_EXE_whisperq")),
        settings,
    )
}

pub fn command_of(binary: &str, settings: &[&str]) -> Command {
    let mut command = Command::new(binary);
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("WHISPERQ_") || name == "RUST_LOG")
    {
        command.env_remove(name);
    }
    // The long time-out keeps a slow machine from being refused.
    let usual =
        ["model.name=openai/whisper-tiny", "http.listen=127.0.0.1:0", "limits.request_timeout_s=3600"];
    // ggml's threads spin, and slow down tenfold when another test shares the cores.
    let on_ggml =
        settings.iter().any(|setting| setting.ends_with("=whispercpp") || setting.ends_with("=ggml"));
    command.args(on_ggml.then_some("--set=engine.threads=1"));
    command.arg(format!("--set=audio.voice_model={}", *VOICE_MODEL));
    command.args(usual.iter().chain(settings).map(|setting| format!("--set={setting}")));
    command
}

/// Whether the command succeeded, and its output and error text.
pub fn run(command: &mut Command) -> (bool, String, String) {
    let output = command.output().unwrap();
    (
        output.status.success(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

/// The status and the body.
pub async fn get(address: &str, path: &str) -> (u16, String) {
    let mut socket = tokio::net::TcpStream::connect(address).await.unwrap();
    socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).await.unwrap();
    (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.trim().to_owned())
}

pub struct Worker {
    process: Process,
    http: String,
}

impl Worker {
    pub async fn real(nats: &Nats, settings: &[&str]) -> Self {
        Self::spawn(&nats.url(), &mut command(settings)).await.ready().await
    }

    /// A worker whose engine takes `ms` for a window, and hears it as its number of samples.
    pub async fn fake(nats: &Nats, ms: usize, settings: &[&str]) -> Self {
        Self::spawn_fake(&nats.url(), ms, settings).await.ready().await
    }

    pub async fn spawn_fake(url: &str, ms: usize, settings: &[&str]) -> Self {
        Self::spawn_fake_of(url, ms, &mut command(settings)).await
    }

    pub async fn spawn_fake_of(url: &str, ms: usize, command: &mut Command) -> Self {
        Self::spawn(
            url,
            command.env("WHISPERQ_AUDIO__DETECT_VOICE", "false").env("WHISPERQ_FAKE_ENGINE", ms.to_string()),
        )
        .await
    }

    pub async fn spawn(url: &str, command: &mut Command) -> Self {
        let mut process = Process::spawn(command.env("WHISPERQ_NATS__URL", url).arg("serve"));
        Self { http: process.logs("listening for HTTP address=").await, process }
    }

    pub async fn ready(mut self) -> Self {
        self.logs(" ready ").await;
        self
    }

    pub async fn get(&self, path: &str) -> (u16, String) {
        get(&self.http, path).await
    }

    /// The sum of the series that start with `whisperq_` and `name`.
    pub async fn metric(&self, name: &str) -> f64 {
        let (_, text) = self.get("/metrics").await;
        let name = format!("whisperq_{name}");
        text.lines()
            .filter(|line| line.starts_with(&name))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }

    pub async fn holds(&self, depth: usize) {
        until("the queue's depth", async || self.metric("queue_depth").await == depth as f64).await
    }
}

impl Deref for Worker {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Worker {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
