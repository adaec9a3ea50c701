fn main() -> std::process::ExitCode {
    whisperq::run()
}
