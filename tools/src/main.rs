//! The command line of rdma-cep.

fn main() -> std::process::ExitCode {
    cepctl::main()
}
