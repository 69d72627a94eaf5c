// Package errs has the errors that the root package exports and the packages under it return.
package errs

import (
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/record"
)

// The root package documents these.
var (
	ErrHeld    = errors.New("held by another")
	ErrNotHeld = errors.New("not held")
	ErrLost    = errors.New("lock lost")
	ErrOverdue = errors.New("held for too long")
	ErrInvalid = errors.New("invalid input")
)

// Invalid returns an ErrInvalid that says what is wrong, and how to fix it.
func Invalid(problem string) error { return fmt.Errorf("%w: %s", ErrInvalid, problem) }

// A Refuser returns the caller's error for being kept out of a Lease. That error matches ErrHeld.
type Refuser func(types.NamespacedName, record.Blocker) error
