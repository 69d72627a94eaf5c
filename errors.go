package leaselock

import (
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/errs"
	"github.com/leaselock/leaselock/internal/observe"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/store"
)

// Match these with errors.Is. An error from the API server stays in the chain, so apierrors.IsForbidden and
// its like work on whatever this package returns.
var (
	// ErrHeld means that someone else has the Lease. The error is a [*HeldError].
	ErrHeld = errHeld // "held by another"
	// ErrNotHeld means that the caller tried to renew or release what it does not have.
	ErrNotHeld = errNotHeld // "not held"
	// ErrLost means that a hold ended before its release, so others may have entered since.
	ErrLost = errLost // "lock lost"
	// ErrOverdue means that a hold has lasted longer than [WithMaxHold] allows.
	ErrOverdue = errOverdue // "held for too long"
	// ErrInvalid means that an argument or option is wrong. Nothing was written.
	ErrInvalid = errInvalid // "invalid input"
)

// These keep an internal package's name out of the documentation above.
var (
	errHeld    = errs.ErrHeld
	errNotHeld = errs.ErrNotHeld
	errLost    = errs.ErrLost
	errOverdue = errs.ErrOverdue
	errInvalid = errs.ErrInvalid
)

// HeldError says who has a Lease, and when to try again. It matches [ErrHeld].
//
// Its text stays the same for as long as the holder's name does, so it can go into a status condition.
type HeldError struct {
	// Key names the Lease. It is empty for a label lease.
	Key types.NamespacedName
	// Holder is the holder's name. For a Lock that is its identity, without the random part. Among
	// shares it is one of theirs.
	Holder string
	// RetryAfter is the time until the hold could expire, kept between 100 ms and 1 min so that it can
	// serve as a RequeueAfter.
	RetryAfter time.Duration
	// Reason is what the holder gave to [WithReason]. It is not part of the error's text.
	Reason string
}

// Error names the holder.
func (e *HeldError) Error() string { return fmt.Sprintf("held by %q", e.Holder) }

// Is reports whether target is [ErrHeld].
func (e *HeldError) Is(target error) bool { return target == ErrHeld }

const (
	minAdvice     = 100 * time.Millisecond
	maxRetryAfter = time.Minute
)

func heldBy(key types.NamespacedName, holder string, left time.Duration) *HeldError {
	return &HeldError{Key: key, Holder: holder, RetryAfter: clamp(left, minAdvice, maxRetryAfter)}
}

// refusal returns the error for being kept out by b.
func refusal(key types.NamespacedName, b record.Blocker) error {
	held := heldBy(key, b.Name, b.Left)
	held.Reason = b.Reason
	if b.Terminating {
		return fmt.Errorf("the Lease is being deleted, and cannot be used until its finalizers are removed: %w", held)
	}
	return held
}

// retryAfter returns the advice in a refusal.
func retryAfter(err error) time.Duration {
	if held := (*HeldError)(nil); errors.As(err, &held) {
		return held.RetryAfter
	}
	return 0
}

// outcome sorts the end of a call that asked for a hold, for the metrics.
func outcome(ctx context.Context, fresh bool, err error) observe.Outcome {
	switch {
	case err == nil && fresh:
		return observe.Acquired
	case err == nil:
		return observe.Renewed
	case errors.Is(err, ctx.Err()):
		return observe.GaveUp
	case errors.Is(err, ErrHeld):
		return observe.Held
	}
	return observe.Failed
}

func clamp(d, lowest, highest time.Duration) time.Duration { return min(max(d, lowest), highest) }

func invalid(problem string) error { return errs.Invalid(problem) }

// wrap gives an error the form in which it leaves the package. It returns nil for nil.
func wrap(action string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("leaselock: %s: %w", action, err)
}

// wrapOn is wrap for an action on one Lease.
func wrapOn(action string, key types.NamespacedName, err error) error {
	if err == nil {
		return nil
	}
	return wrap(action+" "+key.String(), err)
}

// raise returns err, unless the caller's client panicked. Then it panics in its turn: by now everything has
// been cleaned up, and this is the caller's goroutine.
func raise(err error) error {
	if panicked := (*store.Panic)(nil); errors.As(err, &panicked) {
		panic(panicked.Value)
	}
	return err
}

// failure is the last step of a public function that returns err.
func failure(action string, err error) error { return raise(wrap(action, err)) }

// failureOn is failure for an action on one Lease.
func failureOn(action string, key types.NamespacedName, err error) error {
	return raise(wrapOn(action, key, err))
}
