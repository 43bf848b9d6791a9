fn main() -> std::process::ExitCode {
    kubectl_rollouts::main()
}
