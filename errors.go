package leaselock

import (
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// Match these with errors.Is. An error from the API server stays in the chain, so apierrors.IsForbidden and
// its like work on whatever this package returns.
var (
	// ErrHeld means that someone else has the Lease. The error is a [*HeldError].
	ErrHeld = errors.New("held by another")
	// ErrNotHeld means that the caller tried to renew or release what it does not have.
	ErrNotHeld = errors.New("not held")
	// ErrLost means that a hold ended before its release, so others may have entered since.
	ErrLost = errors.New("lock lost")
	// ErrOverdue means that a hold has lasted longer than [WithMaxHold] allows.
	ErrOverdue = errors.New("held for too long")
	// ErrInvalid means that an argument or option is wrong. No request was made.
	ErrInvalid = errors.New("invalid input")
)

// HeldError says who has a Lease, and when to try again. It matches [ErrHeld].
//
// Its text stays the same for as long as the holder's name does, so it can go into a status condition.
type HeldError struct {
	// Key names the Lease. It is empty for a label lease.
	Key types.NamespacedName
	// Holder is the holder's name. For a Lock that is its identity, without the random part.
	Holder string
	// RetryAfter is the time until the hold could expire, kept between 100 ms and 1 min so that it can
	// serve as a RequeueAfter.
	RetryAfter time.Duration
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

func clamp(d, lowest, highest time.Duration) time.Duration { return min(max(d, lowest), highest) }

func invalid(problem string) error { return fmt.Errorf("%w: %s", ErrInvalid, problem) }

// failure is the form in which every error leaves the package. It returns nil for nil.
func failure(action string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("leaselock: %s: %w", action, err)
}

// failureOn is failure for an action on one Lease.
func failureOn(action string, key types.NamespacedName, err error) error {
	if err == nil {
		return nil
	}
	return failure(action+" "+key.String(), err)
}

// interrupted returns the error of an ended context, with its cause and with what was in the way, if anything.
func interrupted(ctx context.Context, obstacle error) error {
	err := ctx.Err()
	if cause := context.Cause(ctx); !errors.Is(err, cause) {
		err = fmt.Errorf("%w: %w", err, cause)
	}
	if obstacle == nil {
		return err
	}
	return fmt.Errorf("%w: %w", err, obstacle)
}
