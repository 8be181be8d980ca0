#include "distributed/communicator.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <memory>
#include <new>
#include <stdexcept>

#include "support/fail.hpp"
#include "tilefold/distributed.hpp"

namespace tilefold {
namespace detail {
namespace {

/// The first character of a failure's text says which exception the other ranks throw.
constexpr char bad_input = 'E';
constexpr char other_failure = 'F';

/// The first round also makes the connections.
constexpr int probe_bytes = 256 << 10;
constexpr int probe_rounds = 3;

std::string text_of(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const Error& error) {
    return bad_input + std::string(error.what());
  } catch (const std::bad_alloc&) {
    return other_failure + std::string("out of memory");
  } catch (const std::exception& error) {
    return other_failure + std::string(error.what());
  } catch (...) {
    return other_failure + std::string("an exception of an unknown type");
  }
}

/// FNV-1a, less its top bit so that it can be negated.
Index fingerprint(std::string_view text) {
  std::uint64_t hash = 0xCBF29CE484222325;
  for (const char c : text) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001B3;
  return Index(hash >> 1);
}

/// For calls on the user's communicator, whose error handler may let them return.
void check_mpi(int status) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw std::runtime_error("MPI failed: " + std::string(text.data(), length));
}

bool holds(int (*query)(int*)) {
  int flag = 0;
  check_mpi(query(&flag));
  return flag != 0;
}

/// These are the errors that a rank cannot share, since it may not talk to the others.
void require_usable(MPI_Comm comm, std::string_view operation) {
  if (!holds(MPI_Initialized)) fail(operation, ": MPI is not initialized");
  if (holds(MPI_Finalized)) fail(operation, ": MPI is finalized");
  int level = 0;
  check_mpi(MPI_Query_thread(&level));
  if (level < MPI_THREAD_SERIALIZED && !holds(MPI_Is_thread_main)) {
    fail(operation,
         ": only the thread that initialized MPI may call it below MPI_THREAD_SERIALIZED");
  }
  if (comm == MPI_COMM_NULL) fail(operation, ": comm is MPI_COMM_NULL");
  int inter = 0;
  check_mpi(MPI_Comm_test_inter(comm, &inter));
  if (inter != 0) fail(operation, ": comm is an inter-communicator");
}

int attribute_key() {
  static const int key = [] {
    const auto release = [](MPI_Comm, int, void* kept, void*) {
      delete static_cast<Communicator*>(kept);
      return int{MPI_SUCCESS};
    };
    int created = MPI_KEYVAL_INVALID;
    check_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, release, &created, nullptr));
    return created;
  }();
  return key;
}

}  // namespace

Communicator& Communicator::of(MPI_Comm comm, std::string_view operation) {
  require_usable(comm, operation);
  void* kept = nullptr;
  int found = 0;
  check_mpi(MPI_Comm_get_attr(comm, attribute_key(), static_cast<void*>(&kept), &found));
  if (found != 0) return *static_cast<Communicator*>(kept);
  std::unique_ptr<Communicator> created(new Communicator(comm));
  check_mpi(MPI_Comm_set_attr(comm, attribute_key(), created.get()));
  return *created.release();
}

Communicator::Communicator(MPI_Comm original) : buffers_(2 * std::size_t{probe_bytes}) {
  std::ranges::fill(buffers_.bytes(), std::byte{0});
  check_mpi(MPI_Comm_rank(original, &rank_));
  check_mpi(MPI_Comm_size(original, &size_));
  // Unlike MPI_Comm_dup, a split does not run the copy callbacks of the user's attributes.
  check_mpi(MPI_Comm_split(original, 0, rank_, &handle_));
  // A failed call leaves MPI in no defined state, and requests that still point at the buffers.
  check_mpi(MPI_Comm_set_errhandler(handle_, MPI_ERRORS_ARE_FATAL));
  if (size_ > 1) seconds_per_byte = time_link();
}

/// MPI does not say how ranks are connected, and even on one machine they may talk over TCP.
double Communicator::time_link() {
  std::byte* memory = buffers_.bytes().data();
  double best = std::numeric_limits<double>::max();
  for (int round = 0; round < probe_rounds; ++round) {
    const double begin = MPI_Wtime();
    MPI_Sendrecv(memory, probe_bytes, MPI_BYTE, (rank_ + 1) % size_, 0, memory + probe_bytes,
                 probe_bytes, MPI_BYTE, (rank_ + size_ - 1) % size_, 0, handle_, MPI_STATUS_IGNORE);
    double seconds = MPI_Wtime() - begin;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, handle_);
    best = std::min(best, seconds);
  }
  return best / probe_bytes;
}

Communicator::~Communicator() {
  // The attributes of MPI_COMM_WORLD may be deleted when it is too late to free anything.
  int finalized = 0;
  MPI_Finalized(&finalized);
  if (finalized == 0) MPI_Comm_free(&handle_);
}

Index Communicator::agree(std::string_view operation, FunctionRef<Terms()> prepare) const {
  Terms terms;
  std::exception_ptr failure;
  try {
    terms = prepare();
    terms.text.insert(0, operation);
  } catch (...) {
    failure = std::current_exception();
  }
  const Index print = fingerprint(terms.text);
  std::array<Index, 4> least = {failure ? rank_ : size_, print, -print, terms.offer};
  MPI_Allreduce(MPI_IN_PLACE, least.data(), least.size(), MPI_INT64_T, MPI_MIN, handle_);
  const auto [first_failed, lowest, negated_highest, offer] = least;
  if (first_failed < size_) throw_failure(failure, int(first_failed));
  if (lowest != -negated_highest) throw_disagreement(terms.text);
  return offer;
}

void Communicator::abort(const char* why) const {
  std::fprintf(stderr, "tilefold: rank %d cannot go on with its messages: %s\n", rank_, why);
  MPI_Abort(handle_, EXIT_FAILURE);
  std::abort();  // MPI_Abort promises only its best attempt
}

std::span<std::byte> Communicator::buffers(Index bytes) {
  if (bytes > buffer_bytes()) {
    buffers_ = {};
    buffers_ = Pages(bytes);
  }
  return buffers_.bytes();
}

void Communicator::in_buffers(FunctionRef<void(Arena&)> lay_out) {
  Arena counter;
  lay_out(counter);
  Arena arena(buffers(counter.size()));
  lay_out(arena);
}

std::string Communicator::broadcast(std::string text, int root) const {
  int length = int(std::min<std::size_t>(text.size(), std::numeric_limits<int>::max()));
  MPI_Bcast(&length, 1, MPI_INT, root, handle_);
  text.resize(length);
  MPI_Bcast(text.data(), length, MPI_CHAR, root, handle_);
  return text;
}

void Communicator::throw_failure(const std::exception_ptr& own, int root) const {
  const std::string text = broadcast(rank_ == root ? text_of(own) : "", root);
  const std::string message = text.substr(1) + " (on rank " + std::to_string(root) + ")";
  if (text.front() == bad_input) throw Error(message);
  if (rank_ == root) std::rethrow_exception(own);
  throw std::runtime_error(message);
}

void Communicator::throw_disagreement(const std::string& own) const {
  const std::string first = broadcast(own, 0);
  int other = own == first ? size_ : rank_;
  MPI_Allreduce(MPI_IN_PLACE, &other, 1, MPI_INT, MPI_MIN, handle_);
  fail("the ranks disagree: rank 0 calls ", first, ", and rank ", other, " calls ",
       broadcast(own, other));
}

}  // namespace detail

void distributed::together(MPI_Comm comm, const std::function<void()>& work) {
  detail::Communicator::of(comm, "together").agree("together", [&] {
    work();
    return detail::Terms{};
  });
}

}  // namespace tilefold
