package store

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

type verb string

const (
	verbGet    verb = "get"
	verbCreate verb = "create"
	verbPatch  verb = "patch"
	verbDelete verb = "delete"
	verbList   verb = "list"
	verbWatch  verb = "watch"
)

// Fault says what a failed request means for the next one.
type Fault int

// The faults.
const (
	// Lasting will fail the same way again. Nothing was written.
	Lasting Fault = iota
	// Race means that the write's condition did not hold. Nothing was written.
	Race
	// Refused is a 422 with a reason: a denial, unless a read shows that the Lease has moved on.
	Refused
	// Busy asks to try again later. Nothing was written.
	Busy
	// Passing may succeed next time. A write may have landed, or may still land.
	Passing
	// Unknown is an error of no known sort. It is handled as Passing, but never for long.
	Unknown
)

// Error is a failed request. Its text names the fix, where there is one.
type Error struct {
	verb  verb
	fault Fault
	err   error
}

func newError(v verb, err error) *Error { return &Error{verb: v, fault: classify(v, err), err: err} }

func (e *Error) Unwrap() error { return e.err }

func (e *Error) Error() string {
	return fmt.Sprintf("%s lease: %v%s", e.verb, e.err, e.advice())
}

func (e *Error) advice() string {
	switch {
	case e.fault != Lasting && e.fault != Refused:
		return ""
	case apierrors.HasStatusCause(e.err, corev1.NamespaceTerminatingCause):
		return " (the namespace is terminating: keep the Lease in one that outlives what it guards)"
	case apierrors.IsNotFound(e.err) && e.verb == verbCreate:
		return " (the namespace is missing: create it, or name another)"
	case strings.Contains(e.err.Error(), "denied"):
		return " (denied by admission: change the policy, or the Lease's labels and annotations)"
	case apierrors.IsForbidden(e.err):
		return fmt.Sprintf(" (forbidden: the role needs the verb %q on leases.coordination.k8s.io)", e.verb)
	case apierrors.IsUnauthorized(e.err):
		return " (check the client's credentials)"
	}
	return ""
}

// FaultOf returns the Fault of the request that err wraps. Any other error is Lasting.
func FaultOf(err error) Fault {
	if e := (*Error)(nil); errors.As(err, &e) {
		return e.fault
	}
	return Lasting
}

func classify(v verb, err error) Fault {
	var status apierrors.APIStatus
	if !errors.As(err, &status) {
		return classifyPlain(v, err)
	}
	switch code := status.Status().Code; {
	case v == verbPatch && FailedTest(err),
		v == verbCreate && apierrors.IsAlreadyExists(err),
		v == verbDelete && apierrors.IsConflict(err),
		v != verbCreate && v != verbList && apierrors.IsNotFound(err):
		return Race
	case v == verbPatch && apierrors.IsInvalid(err):
		return Refused
	case code == http.StatusTooManyRequests, code == http.StatusConflict:
		return Busy
	case code == http.StatusRequestTimeout, code >= http.StatusInternalServerError:
		return Passing
	}
	return Lasting
}

func classifyPlain(v verb, err error) Fault {
	var (
		certErr *tls.CertificateVerificationError
		netErr  net.Error
	)
	switch {
	case v == verbPatch && FailedTest(err):
		return Race
	case errors.As(err, &certErr), errors.Is(err, errCannotWatch):
		return Lasting
	case strings.Contains(err.Error(), "client rate limiter"):
		return Busy
	case errors.As(err, &netErr), errors.Is(err, context.Canceled),
		errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return Passing
	}
	return Unknown
}

// FailedTest reports whether err says that a JSON Patch did not apply. The server answers that with a 422
// that gives no reason, and the fakes with the patch library's own error. Should either wording change,
// the fault becomes Refused or Unknown, and both lead to a fresh read too.
func FailedTest(err error) bool {
	text := err.Error()
	if status := apierrors.APIStatus(nil); errors.As(err, &status) {
		return apierrors.IsInvalid(err) && strings.HasPrefix(text, "the server rejected our request")
	}
	return strings.Contains(text, "test failed") || strings.Contains(text, "operation does not apply")
}
