//! Turns the steps of a calculation into instructions for `kernels/interpreter.cuh`.
//!
//! A lane has room for only a few words at once. So constants take no register, each step is put
//! off until something needs it, and a register is reused after the last use of its word.

use std::cmp::Reverse;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use crate::decode::{Arithmetic, Calculation, Comparison, Sieve, Step, StepId, Unary};
use crate::{Error, Result};

/// The most steps, operands or results of a calculation. It bounds how deep [`compile`] recurses.
pub const MOST_STEPS: usize = 512;

// The twins of the arguments in `kernels/interpreter.cuh`.
const REGISTERS: u16 = 20;
const ZERO: u16 = REGISTERS;
const NULL_WORD: u16 = ZERO + 1;
const FIRST_CONSTANT: u16 = NULL_WORD + 1;

/// The twin of `Operation` in `kernels/arithmetic.cuh`.
#[derive(Clone, Copy)]
enum Operation {
    Read,
    Yield,
    And,
    Or,
    IsNull,
    If,
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    FloatAdd,
    FloatSubtract,
    FloatMultiply,
    FloatDivide,
    FloatRemainder,
    FloorDivide,
    Within,
    ToFloat,
    ToInteger,
    ToSingle,
    FloatKey,
    TotalOrder,
    Year,
    Month,
    Day,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Chain,
    InSieve,
}

impl Operation {
    /// `None` for a constant.
    fn of(step: &Step) -> Option<Self> {
        Some(match step {
            Step::Constant(_) => return None,
            Step::Operand(_) => Self::Read,
            Step::Integer(_, Arithmetic::Add, _) => Self::Add,
            Step::Integer(_, Arithmetic::Subtract, _) => Self::Subtract,
            Step::Integer(_, Arithmetic::Multiply, _) => Self::Multiply,
            Step::Integer(_, Arithmetic::Divide, _) => Self::Divide,
            Step::Integer(_, Arithmetic::Remainder, _) => Self::Remainder,
            Step::Float(_, Arithmetic::Add, _) => Self::FloatAdd,
            Step::Float(_, Arithmetic::Subtract, _) => Self::FloatSubtract,
            Step::Float(_, Arithmetic::Multiply, _) => Self::FloatMultiply,
            Step::Float(_, Arithmetic::Divide, _) => Self::FloatDivide,
            Step::Float(_, Arithmetic::Remainder, _) => Self::FloatRemainder,
            Step::FloorDivide(..) => Self::FloorDivide,
            Step::Within(..) => Self::Within,
            Step::Unary(Unary::ToFloat, _) => Self::ToFloat,
            Step::Unary(Unary::ToInteger, _) => Self::ToInteger,
            Step::Unary(Unary::ToSingle, _) => Self::ToSingle,
            Step::Unary(Unary::FloatKey, _) => Self::FloatKey,
            Step::Unary(Unary::TotalOrder, _) => Self::TotalOrder,
            Step::Unary(Unary::Year, _) => Self::Year,
            Step::Unary(Unary::Month, _) => Self::Month,
            Step::Unary(Unary::Day, _) => Self::Day,
            Step::Compare(_, Comparison::Equal, _) => Self::Equal,
            Step::Compare(_, Comparison::NotEqual, _) => Self::NotEqual,
            Step::Compare(_, Comparison::Less, _) => Self::Less,
            Step::Compare(_, Comparison::LessOrEqual, _) => Self::LessOrEqual,
            Step::And(..) => Self::And,
            Step::Or(..) => Self::Or,
            Step::IsNull(_) => Self::IsNull,
            Step::If(..) => Self::If,
            Step::Chain(..) => Self::Chain,
            Step::InSieve(..) => Self::InSieve,
        })
    }
}

/// The twin of `Instruction` in `kernels/interpreter.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Instruction {
    operation: u8,
    to: u8,
    arguments: [u16; 3],
}

const _: () = assert!(size_of::<Instruction>() == 8);

/// A calculation's steps as the kernels take them.
#[derive(Default)]
pub struct Compiled<'a> {
    pub instructions: Vec<Instruction>,
    pub constants: Vec<i64>,
    /// The constants that have yet to be set to a sieve's address, by their position.
    pub sieves: Vec<(usize, &'a Arc<Sieve>)>,
}

struct Compiler<'a> {
    calculation: &'a Calculation,
    compiled: Compiled<'a>,
    /// For each step: the longest chain of steps that it waits for.
    depths: Vec<usize>,
    /// For each step: how many instructions have yet to use it.
    uses: Vec<usize>,
    /// For each step that has been taken: the argument that stands for its word.
    places: Vec<Option<u16>>,
    /// The positions of the results that have not been handed over.
    unyielded: Vec<usize>,
    free_registers: Vec<u16>,
}

impl Compiler<'_> {
    fn constant(&mut self, word: i64) -> u16 {
        self.compiled.constants.push(word);
        FIRST_CONSTANT + self.compiled.constants.len() as u16 - 1
    }

    fn emit(&mut self, operation: Operation, to: u16, arguments: [u16; 3]) {
        let instruction = Instruction { operation: operation as u8, to: to as u8, arguments };
        self.compiled.instructions.push(instruction);
    }

    /// The argument for one use of a step that has been taken. The last use frees its register.
    fn consume(&mut self, id: StepId) -> u16 {
        let place = self.places[id].expect("a step is taken before it is used");
        self.uses[id] -= 1;
        if self.uses[id] == 0 && place < REGISTERS {
            self.free_registers.push(place);
        }
        place
    }

    /// Hands over the results that are ready. The kernels need the first before any other.
    fn yield_ready(&mut self) {
        let results = &self.calculation.results;
        let is_ready = |position: usize| self.places[results[position]].is_some();
        let ready = self.unyielded.extract_if(.., |position| is_ready(0) && is_ready(*position));
        for position in ready.collect::<Vec<_>>() {
            let word = self.consume(results[position]);
            self.emit(Operation::Yield, 0, [word, position as u16, ZERO]);
        }
    }

    /// Takes a step after all that it needs. Returns `None` if the registers run out.
    fn take(&mut self, id: StepId) -> Option<()> {
        if self.places[id].is_some() {
            return Some(());
        }
        let step = &self.calculation.steps[id];
        // The deepest goes first, so that the others' words do not wait in registers meanwhile.
        let mut needed = step.arguments();
        needed.sort_by_key(|&argument| Reverse(self.depths[argument]));
        needed.into_iter().try_for_each(|argument| self.take(argument))?;

        let mut arguments = [ZERO; 3];
        for (argument, used) in arguments.iter_mut().zip(step.arguments()) {
            *argument = self.consume(used);
        }
        match *step {
            Step::Constant(word) => {
                self.places[id] = Some(word.map_or(NULL_WORD, |word| self.constant(word)));
            }
            Step::Operand(position) => arguments[1] = position as u16,
            Step::FloorDivide(_, by) => arguments[1] = self.constant(by),
            Step::Within(_, low, high) => {
                (arguments[1], arguments[2]) = (self.constant(low), self.constant(high));
            }
            Step::InSieve(_, ref sieve) => {
                self.compiled.sieves.push((self.compiled.constants.len(), sieve));
                arguments[1] = self.constant(0);
            }
            _ => {}
        }
        if let Some(operation) = Operation::of(step) {
            let to = self.free_registers.pop()?;
            self.emit(operation, to, arguments);
            self.places[id] = Some(to);
            if self.uses[id] == 0 {
                self.free_registers.push(to);
            }
        }
        self.yield_ready();
        Some(())
    }
}

/// Compiles a calculation that must have so many `results`. Returns `None` if it is too large.
pub fn compile(calculation: &Calculation, results: usize) -> Result<Option<Compiled<'_>>> {
    let Calculation { steps, operands, .. } = calculation;
    let is_sound = |(id, step): (StepId, &Step)| match *step {
        Step::Operand(position) => position < operands.len(),
        _ => step.arguments().iter().all(|&argument| argument < id),
    };
    if calculation.results.len() != results
        || calculation.results.iter().any(|&id| id >= steps.len())
        || !steps.iter().enumerate().all(is_sound)
    {
        let cause = "a calculation lacks a step, an operand or a result";
        return Err(Error::InvalidArgument(cause.into()));
    }
    if steps.len().max(operands.len()).max(results) > MOST_STEPS {
        return Ok(None);
    }
    let (mut depths, mut uses) = (Vec::new(), vec![0; steps.len()]);
    for arguments in steps.iter().map(Step::arguments) {
        depths.push(arguments.iter().map(|&id| depths[id] + 1).max().unwrap_or(0));
        arguments.iter().for_each(|&id| uses[id] += 1);
    }
    calculation.results.iter().for_each(|&id| uses[id] += 1);
    // A step that nothing uses is still taken, since it may give up.
    let unused: Vec<_> = (0..steps.len()).filter(|&id| uses[id] == 0).collect();
    let mut compiler = Compiler {
        calculation,
        compiled: Compiled::default(),
        depths,
        uses,
        places: vec![None; steps.len()],
        unyielded: (0..results).collect(),
        free_registers: (0..REGISTERS).collect(),
    };
    let taken = calculation.results.iter().chain(&unused).try_for_each(|&id| compiler.take(id));
    Ok(taken.map(|()| compiler.compiled))
}
