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
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

type verb uint

const (
	verbGet verb = iota
	verbList
	verbWatch
	verbCreate
	verbPatch
	verbDelete
)

func (v verb) String() string {
	return [...]string{"get", "list", "watch", "create", "patch", "delete"}[v]
}

func (v verb) writes() bool { return v >= verbCreate }

// Fault says what a failed request means for the next one.
type Fault int

// The faults.
const (
	// Permanent will fail the same way again. Nothing was written.
	Permanent Fault = iota
	// Denied is a refusal of the credentials or the role. Nothing was written.
	Denied
	// Race means that the write's condition did not hold, or that the Lease is absent. Nothing was written.
	Race
	// Rejected is a 422 or 400 with a reason: a denial, unless a read shows that the Lease has moved on.
	Rejected
	// Busy asks to try again later. Nothing was written.
	Busy
	// Transient may succeed next time. A write may have landed, or may still land.
	Transient
	// Unknown is an error of no known sort. It is handled as Transient, but never for long.
	Unknown
)

func (f Fault) String() string {
	return [...]string{"Permanent", "Denied", "Race", "Rejected", "Busy", "Transient", "Unknown"}[f]
}

// Error is a failed request. Its text names the fix, where there is one.
type Error struct {
	verb     verb
	fault    Fault
	err      error
	repeated bool // the client sent the request more than once
}

// Unwrap hides a proxy's verdict on the Lease, or apierrors.IsNotFound and its like would believe it.
func (e *Error) Unwrap() error {
	if e.fault == Transient &&
		(apierrors.IsNotFound(e.err) || apierrors.IsConflict(e.err) || apierrors.IsAlreadyExists(e.err)) {
		return nil
	}
	return e.err
}

func (e *Error) Error() string { return fmt.Sprintf("%s lease: %v%s", e.verb, e.err, e.advice()) }

func (e *Error) advice() string {
	text := e.err.Error()
	switch {
	case apierrors.IsUnexpectedServerError(e.err) && e.fault != Busy:
		return " (this answer is not the API server's: check the proxy or load balancer in front of it)"
	case e.fault != Permanent && e.fault != Denied && e.fault != Rejected:
		return ""
	case apierrors.HasStatusCause(e.err, corev1.NamespaceTerminatingCause):
		return " (the namespace is terminating: keep the Lease in one that outlives what it guards)"
	case apierrors.IsNotFound(e.err) && e.verb == verbCreate:
		return " (the namespace is missing: create it, or name another)"
	case apierrors.IsUnauthorized(e.err):
		return " (check the client's credentials)"
	case e.fault == Denied:
		return fmt.Sprintf(" (forbidden: the role needs the verb %q on leases.coordination.k8s.io)", e.verb)
	case strings.Contains(text, "denied"):
		return " (denied by admission: change the policy, or the Lease's labels and annotations)"
	case strings.Contains(text, "quota"):
		return " (a ResourceQuota refuses it: raise count/leases.coordination.k8s.io, or prune idle Leases)"
	case strings.Contains(text, "blockOwnerDeletion"):
		return " (leave BlockOwnerDeletion unset, or allow update on the owner's finalizers)"
	case strings.Contains(text, "ownerRef"):
		return ` (to change the owners of a Lease, the role needs the verb "delete" on it)`
	case apierrors.IsForbidden(e.err):
		return fmt.Sprintf(" (the server forbids %q for the reason that it gives)", e.verb)
	}
	return ""
}

func asError(err error) *Error {
	var e *Error
	errors.As(err, &e)
	return e
}

// FaultOf returns the Fault of the request that err wraps. Anything else is Permanent.
func FaultOf(err error) Fault {
	if e := asError(err); e != nil {
		return e.fault
	}
	return Permanent
}

// RetryAfter returns the delay that the server has asked for with err, or zero.
func RetryAfter(err error) time.Duration {
	seconds, _ := apierrors.SuggestsClientDelay(err)
	return time.Duration(max(seconds, 0)) * time.Second
}

// MayHaveLanded reports whether a write that failed with err may have been stored all the same.
func MayHaveLanded(err error) bool {
	e := asError(err)
	return e != nil && (e.fault == Transient || e.fault == Unknown || e.repeated)
}

type finalError struct{ error }

func (e finalError) Unwrap() error { return e.error }

// Final marks an error of a backend as one that no retry will mend, whatever it looks like.
func Final(err error) error { return finalError{err} }

func classify(v verb, err error) Fault {
	var status apierrors.APIStatus
	switch {
	case errors.As(err, &finalError{}):
		return Permanent
	case !errors.As(err, &status):
		return classifyPlain(v, err)
	case apierrors.IsUnexpectedServerError(err):
		return classifyForeign(status.Status().Code)
	}
	switch code := status.Status().Code; {
	case code == http.StatusNotFound && !saysNotFound(status):
		return Transient // The server does not serve Leases yet.
	case v == verbPatch && FailedTest(err),
		v == verbCreate && apierrors.IsAlreadyExists(err),
		(v == verbDelete || v == verbPatch) && apierrors.IsConflict(err),
		v != verbCreate && v != verbList && code == http.StatusNotFound:
		return Race
	case v == verbPatch && (apierrors.IsInvalid(err) || apierrors.IsBadRequest(err)):
		return Rejected
	case code == http.StatusUnauthorized,
		code == http.StatusForbidden && strings.Contains(err.Error(), " cannot "+v.String()+" "):
		return Denied
	case code == http.StatusTooManyRequests, code == http.StatusConflict:
		return Busy
	case code == http.StatusRequestTimeout, code >= http.StatusInternalServerError:
		return Transient
	}
	return Permanent
}

// ProvesAbsence reports whether err is the API server's own word that an object does not exist.
func ProvesAbsence(err error) bool {
	var status apierrors.APIStatus
	return apierrors.IsNotFound(err) && !apierrors.IsUnexpectedServerError(err) &&
		errors.As(err, &status) && saysNotFound(status)
}

// saysNotFound tells `leases "x" not found` from the 404 for a path that is not served.
func saysNotFound(status apierrors.APIStatus) bool {
	return !strings.HasPrefix(status.Status().Message, "the server could not find the requested resource")
}

// classifyForeign sorts an answer that has no Status in it, and so is a proxy's. It proves nothing about the Lease.
func classifyForeign(code int32) Fault {
	switch code {
	case http.StatusUnauthorized, http.StatusForbidden:
		return Denied
	case http.StatusTooManyRequests:
		return Busy // The API server's own flow control answers so.
	case http.StatusBadRequest, http.StatusMethodNotAllowed, http.StatusNotAcceptable,
		http.StatusRequestEntityTooLarge, http.StatusUnsupportedMediaType:
		return Unknown
	}
	return Transient
}

func classifyPlain(v verb, err error) Fault {
	var (
		certErr *tls.CertificateVerificationError
		netErr  net.Error
	)
	switch {
	case v == verbPatch && FailedTest(err):
		return Race
	case errors.As(err, &certErr):
		return Permanent
	case strings.Contains(err.Error(), "client rate limiter"):
		return Busy
	case errors.As(err, &netErr), errors.Is(err, context.Canceled),
		errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return Transient
	}
	return Unknown
}

// FailedTest reports whether err says that a JSON Patch did not apply. The server answers that with a 422
// that gives no reason, and the fakes with the patch library's own error. Any other wording becomes
// Rejected or Unknown, and both lead to a fresh read too.
func FailedTest(err error) bool {
	text := err.Error()
	if status := apierrors.APIStatus(nil); errors.As(err, &status) {
		return apierrors.IsInvalid(err) && !apierrors.IsUnexpectedServerError(err) &&
			strings.HasPrefix(text, "the server rejected our request")
	}
	return strings.Contains(text, "test failed") || strings.Contains(text, "operation does not apply")
}
