//! Misuse that the types cannot rule out ends in a panic, before ggml sees it.

use half::f16;

use super::*;

fn cpu() -> Device {
    Device::open(Some(false), 1).unwrap()
}

/// Looks up two of three rows. The table's only owner is the program.
fn lookup(scratch: Scratch, bound: usize) -> (Program, (IndexInput, Output)) {
    let table = Resident::from_f32(&cpu(), 2, &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0]).unwrap();
    let built = Program::build(scratch, 16, |graph| {
        let (input, indices) = graph.indices(2, bound);
        (input, graph.output(graph.resident(&table).get_rows(indices)))
    });
    built.unwrap()
}

#[test]
fn a_program_keeps_its_matrices_and_hands_on_its_memory() {
    let (first, _) = lookup(Scratch::new(&cpu()), 3);
    let (mut program, (input, output)) = lookup(first.into_scratch(), 3);
    program.write_indices(input, [2, 0]);
    assert_eq!(program.run().unwrap().read::<f32>(output, 0..4), [4.0, 5.0, 0.0, 1.0]);
}

#[test]
#[should_panic = "another program's"]
fn a_handle_dies_with_its_program() {
    let (first, (input, _)) = lookup(Scratch::new(&cpu()), 3);
    lookup(first.into_scratch(), 3).0.write_indices(input, [0, 0]);
}

#[test]
#[should_panic = "out of bounds"]
fn an_index_past_its_bound_is_refused() {
    let (mut program, (input, _)) = lookup(Scratch::new(&cpu()), 3);
    program.write_indices(input, [0, 3]);
}

#[test]
#[should_panic = "may pass the last row"]
fn a_bound_past_the_table_is_refused() {
    lookup(Scratch::new(&cpu()), 4);
}

#[test]
#[should_panic = "not written"]
fn a_second_run_needs_its_indices_again() {
    let (mut program, (input, _)) = lookup(Scratch::new(&cpu()), 3);
    program.write_indices(input, [0, 1]);
    program.run().unwrap();
    let _ = program.run();
}

/// Only CUDA takes the second form, but its arithmetic is the same anywhere. In f16 these sums would
/// stop growing at 2,048.
#[test]
fn a_product_in_halves_is_the_same_product() {
    let device = cpu();
    let inputs = 4096;
    let outputs = 5;
    let rows = 18;
    let matrix = Resident::new(&device, Type::F16, inputs, outputs).unwrap();
    matrix.write(
        0,
        &(0..inputs * outputs).map(|at| f16::from_f32((at / inputs + 1) as f32)).collect::<Vec<_>>(),
    );
    let (mut program, (input, products)) = Program::build(Scratch::new(&device), 16, |graph| {
        let (input, x) = graph.input(inputs, rows);
        let matrix = graph.resident(&matrix);
        (input, [x.times(matrix), x.times_in_halves(matrix)].map(|product| graph.output(product)))
    })
    .unwrap();
    program.write(input, [&(0..inputs * rows).map(|at| (at / inputs) as f32).collect::<Vec<_>>()[..]]);
    let expected: Vec<f32> =
        (0..outputs * rows).map(|at| (inputs * (at / outputs) * (at % outputs + 1)) as f32).collect();
    let results = program.run().unwrap();
    for product in products {
        assert_eq!(results.read::<f32>(product, 0..outputs * rows), expected);
    }
}
