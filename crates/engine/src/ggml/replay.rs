//! A graph that runs many times in a row, as a decoder's step does.
//!
//! On CUDA, ggml captures a stream's graph and replays it for as long as the same one follows. After
//! four in a row that it could capture and that all differed, it gives that up for good. So such graphs have
//! a stream to themselves, and each new one comes after one that cannot be captured.

use super::{Device, Error, Graph, Program, Resident, Scratch, Type, Workspace};

/// The side of the matrices in the graph that cannot be captured.
const SIDE: usize = 64;

/// `T` is the handles to the graph's inputs and outputs.
pub struct Replay<T> {
    pub workspace: Workspace,
    /// Those of the workspace's program.
    pub handles: Option<T>,
    uncapturable: Program,
}

impl<T> Replay<T> {
    pub fn new(device: &Device) -> anyhow::Result<Self> {
        let stream = device.new_stream()?;
        let zeros =
            |kind: Type| Resident::new(&stream, kind, SIDE, SIDE).inspect(|zeros| zeros.clear(0..SIDE));
        let rows = zeros(Type::F32)?;
        let matrix = zeros(Type::F16)?;
        let (uncapturable, ()) = Program::build(Scratch::new(&stream), 16, |graph| {
            let rows = graph.resident(&rows);
            let matrix = graph.resident(&matrix);
            // The product sets up cuBLAS for this stream, which is better done outside a capture.
            graph.compute(if stream.is_cuda() { rows.times_in_halves(matrix) } else { rows }.add(rows));
        })?;
        Ok(Self { workspace: Workspace::new(&stream), handles: None, uncapturable })
    }

    /// The last graph if it still `serves`, and otherwise a new one.
    pub fn keep_or_build(
        &mut self,
        serves: impl FnOnce(&T) -> bool,
        capacity: usize,
        describe: impl for<'g> FnOnce(Graph<'g>) -> T,
    ) -> Result<(&mut Program, &T), Error> {
        let handles = match self.handles.take().filter(serves) {
            Some(handles) => handles,
            None => {
                self.uncapturable.run()?;
                self.workspace.build(capacity, describe)?.1
            }
        };
        let program = self.workspace.program_mut().expect("handles are kept only with their program");
        Ok((program, self.handles.insert(handles)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_graph_between_two_others_cannot_be_captured() {
        assert!(!Replay::<()>::new(&Device::posing_as_cuda()).unwrap().uncapturable.is_capturable());
    }
}
