//! What a cut-over is made of.

/// One numbered instruction in the comments of the output.
#[derive(Debug)]
pub struct CutoverStep {
    pub what: String,
    pub commands: Vec<Command>,
}

#[derive(Debug)]
pub enum Command {
    Shell(String),
    /// Pipes these objects of the output, by their `cutover::id`, into a command.
    Pipe(Vec<String>, &'static str),
}
