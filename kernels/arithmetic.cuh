// What each step of a calculation does to one row. src/decode/calculation.rs defines the steps.
#pragma once

#include "sieve.cuh"

// In the order of `Operation` in src/decode/gpu/instructions.rs.
enum class Operation : u8 {
  // These two are the interpreter's: one reads an operand, and the other hands over a result.
  READ,
  YIELD,
  // These can have a value though an argument is NULL.
  AND,
  OR,
  IS_NULL,
  IF,
  // The rest cannot.
  ADD,
  SUBTRACT,
  MULTIPLY,
  DIVIDE,
  REMAINDER,
  FLOAT_ADD,
  FLOAT_SUBTRACT,
  FLOAT_MULTIPLY,
  FLOAT_DIVIDE,
  FLOAT_REMAINDER,
  FLOOR_DIVIDE,
  WITHIN,
  TO_FLOAT,
  TO_INTEGER,
  TO_SINGLE,
  FLOAT_KEY,
  TOTAL_ORDER,
  YEAR,
  MONTH,
  DAY,
  EQUAL,
  NOT_EQUAL,
  LESS,
  LESS_OR_EQUAL,
  CHAIN,
  IN_SIEVE,
};

constexpr i64 GREATEST_WORD = 0x7fffffffffffffff, LEAST_WORD = -GREATEST_WORD - 1;

// An integer, a truth or the bits of a double. The bits of a NULL are zero.
struct Word {
  i64 bits;
  bool is_null;

  DEVICE bool is_false() const { return !is_null && !bits; }
};

// The wrapped sum, and the multiple of 2^64 that it is short of the true one by: -1, 0 or 1.
struct Carried {
  i64 sum;
  i32 carry;
};

DEVICE Carried add_carrying(i64 a, i64 b) {
  i64 sum = (i64)((u64)a + (u64)b);
  return {sum, ((a ^ sum) & (b ^ sum)) >= 0 ? 0 : b < 0 ? -1 : 1};
}

// A device's NaNs need not have the sign and payload of the host's.
DEVICE i64 float_result(double value, bool& gives_up) {
  gives_up |= value != value;
  return __double_as_longlong(value);
}

// The twin of `civil_date` in src/decode/calculation.rs.
DEVICE i64 date_part(Operation part, i64 days, bool& gives_up) {
  constexpr i64 FIRST_DAY = -719162, LAST_DAY = 2932896;
  gives_up |= days < FIRST_DAY || days > LAST_DAY;
  u32 quarters = ((u32)days + 719468) * 4 | 3, century = quarters / 146097;
  quarters = quarters % 146097 | 3;
  u32 day_of_year = quarters % 1461 / 4, month = (5 * day_of_year + 2) / 153;
  u32 is_next_year = month >= 10;
  if (part == Operation::YEAR) return 100 * century + quarters / 1461 + is_next_year;
  if (part == Operation::MONTH) return month + 3 - 12 * is_next_year;
  return day_of_year - (153 * month + 2) / 5 + 1;
}

// The three divisions share one use of the device's 64-bit division, which is a long routine.
DEVICE i64 divide(Operation operation, i64 a, i64 b, bool& gives_up) {
  if (b == 0 || (a == LEAST_WORD && b == -1)) {
    gives_up = true;
    return 0;
  }
  i64 quotient = a / b, remainder = a - quotient * b;
  if (operation == Operation::REMAINDER) return remainder;
  return quotient - (operation == Operation::FLOOR_DIVIDE && remainder < 0);
}

// An operation on arguments that are not NULL. Floats use the intrinsics that round each result,
// since the compiler may fuse plain operators.
DEVICE i64 apply_to_values(Operation operation, i64 a, i64 b, i64 c, bool& gives_up) {
  constexpr double TWO_TO_THE_62 = 4611686018427387904.0;
  const double x = __longlong_as_double(a), y = __longlong_as_double(b);
  switch (operation) {
    case Operation::ADD: {
      Carried added = add_carrying(a, b);
      gives_up |= added.carry != 0;
      return added.sum;
    }
    case Operation::SUBTRACT: {
      i64 difference = (i64)((u64)a - (u64)b);
      gives_up |= ((a ^ b) & (a ^ difference)) < 0;
      return difference;
    }
    case Operation::MULTIPLY: {
      i64 product = (i64)((u64)a * (u64)b);
      gives_up |= __mul64hi(a, b) != product >> 63;
      return product;
    }
    case Operation::DIVIDE:
    case Operation::REMAINDER:
    case Operation::FLOOR_DIVIDE: return divide(operation, a, b, gives_up);
    case Operation::FLOAT_ADD: return float_result(__dadd_rn(x, y), gives_up);
    case Operation::FLOAT_SUBTRACT: return float_result(__dsub_rn(x, y), gives_up);
    case Operation::FLOAT_MULTIPLY: return float_result(__dmul_rn(x, y), gives_up);
    case Operation::FLOAT_DIVIDE: return float_result(__ddiv_rn(x, y), gives_up);
    case Operation::FLOAT_REMAINDER: return float_result(fmod(x, y), gives_up);
    case Operation::WITHIN: gives_up |= a < b || a > c; return a;
    case Operation::TO_FLOAT: return __double_as_longlong((double)a);
    case Operation::TO_INTEGER:
      if (x > -TWO_TO_THE_62 && x < TWO_TO_THE_62) return (i64)x;
      gives_up = true;
      return 0;
    case Operation::TO_SINGLE: return float_result((float)x, gives_up);
    case Operation::FLOAT_KEY: return a < 0 ? -(a & GREATEST_WORD) : a;
    case Operation::TOTAL_ORDER: return a < 0 ? a ^ GREATEST_WORD : a;
    case Operation::YEAR:
    case Operation::MONTH:
    case Operation::DAY: return date_part(operation, a, gives_up);
    case Operation::EQUAL: return a == b;
    case Operation::NOT_EQUAL: return a != b;
    case Operation::LESS: return a < b;
    case Operation::LESS_OR_EQUAL: return a <= b;
    case Operation::CHAIN: return chain(a, b);
    case Operation::IN_SIEVE: return ((const Sieve*)b)->contains((u64)a);
    default: return 0;
  }
}

// Any operation but READ and YIELD. It sets `gives_up` if the result means nothing.
DEVICE Word apply(Operation operation, Word a, Word b, Word c, bool& gives_up) {
  const bool has_null = a.is_null || b.is_null;
  switch (operation) {
    case Operation::AND: return {a.bits && b.bits, has_null && !a.is_false() && !b.is_false()};
    case Operation::OR: return {a.bits || b.bits, has_null && !a.bits && !b.bits};
    case Operation::IS_NULL: return {a.is_null, false};
    case Operation::IF: return {a.bits ? b.bits : c.bits, a.bits ? b.is_null : c.is_null};
    default:
      if (has_null) return {0, true};
      return {apply_to_values(operation, a.bits, b.bits, c.bits, gives_up), false};
  }
}
