// Package store sends Lease requests through each kind of Kubernetes client, says what their errors mean,
// and follows the API server's clock.
package store

import (
	"context"
	"errors"
	"fmt"
	"net/http/httptrace"
	"runtime/debug"
	"sync/atomic"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/utils/lru"

	"github.com/leaselock/leaselock/internal/record"
)

// backend is what one kind of client must provide.
type backend interface {
	get(ctx context.Context, key types.NamespacedName) (*coordinationv1.Lease, error)
	create(ctx context.Context, w *record.Write, dryRun []string) (*coordinationv1.Lease, error)
	patch(
		ctx context.Context, key types.NamespacedName, w *record.Write, dryRun []string,
	) (*coordinationv1.Lease, error)
	delete(ctx context.Context, key types.NamespacedName, pre *metav1.Preconditions) error
	list(ctx context.Context, namespace string, opts metav1.ListOptions) (*coordinationv1.LeaseList, error)
	watch(ctx context.Context, namespace string, opts metav1.ListOptions) (watch.Interface, error)
}

var (
	errWrongReply = errors.New("the reply is not the Lease that was asked for")
	errGoexit     = Final(errors.New("the client ended its goroutine without a reply"))
)

// Store reads and writes Leases. Each method makes one request, returns when its context ends even if the
// client underneath does not, and fails with an *Error.
type Store struct {
	// OnPanic, if set, hears of each panic in the client, with its stack. Set it before the first request.
	OnPanic func(*Panic)

	backend backend
	clock   clock
	rights  *lru.Cache  // of each right
	line    *connection // nil unless the Store has an HTTP client of its own
	real    atomic.Bool // a reply has shown that the backend is no fake
}

func newStore(b backend) *Store { return &Store{backend: b, rights: lru.New(maxRights)} }

// Now reads the local clock, and sets it beside the server's where the Store has seen that.
func (s *Store) Now() record.Now { return s.clock.read(time.Now()) }

// Suspect says that a request sent at the given time has had no answer. If nothing else has been answered
// since, and the Store owns its connection, later requests go out on a new one.
func (s *Store) Suspect(sent time.Time) {
	if s.line != nil {
		s.line.suspect(sent)
	}
}

// Get reads a Lease from the server, never from a cache. That it does not exist is no error.
func (s *Store) Get(ctx context.Context, key types.NamespacedName) (record.Record, error) {
	r, err := s.lease(ctx, verbGet, key, func(ctx context.Context) (*coordinationv1.Lease, error) {
		return s.backend.get(ctx, key)
	})
	if FaultOf(err) == Race {
		return record.Absent(key), nil
	}
	return r, err
}

// Write sends w, and returns the Lease as w left it.
func (s *Store) Write(ctx context.Context, key types.NamespacedName, w *record.Write) (record.Record, error) {
	if !s.real.Load() {
		defer fakeWatchers.admitWrite()()
	}
	if w.Delete != nil {
		return request(ctx, s, verbDelete, key.Namespace, func(ctx context.Context) (record.Record, error) {
			return record.Absent(key), s.backend.delete(ctx, key, w.Delete)
		})
	}
	return s.send(ctx, key, w, nil)
}

// CheckClock asks the API server for its time, by the dry run of a write to the Lease in r. No proxy can
// have written that time, as it can a Date header.
func (s *Store) CheckClock(ctx context.Context, r record.Record) error {
	_, err := s.send(ctx, r.Key, r.ClockProbe(s.Now()), []string{metav1.DryRunAll})
	return err
}

func (s *Store) send(
	ctx context.Context, key types.NamespacedName, w *record.Write, dryRun []string,
) (record.Record, error) {
	v, sent := verbPatch, time.Now()
	if w.Create != nil {
		v = verbCreate
	}
	r, err := s.lease(ctx, v, key, func(ctx context.Context) (*coordinationv1.Lease, error) {
		if w.Create == nil {
			return s.backend.patch(ctx, key, w, dryRun)
		}
		lease, err := s.backend.create(ctx, w, dryRun)
		if err == nil && dryRun == nil && lease != nil && lease.UID != "" && lease.ResourceVersion == "" {
			return nil, errDryRun // Something on the way has made it one.
		}
		return lease, err
	})
	if at := w.ServerTime(r); !at.IsZero() {
		s.clock.server.Store(&sample{shown: at, sent: sent, received: time.Now()})
	}
	return r, err
}

// List reads one page of the Leases in a namespace.
func (s *Store) List(
	ctx context.Context, namespace string, opts metav1.ListOptions,
) (*coordinationv1.LeaseList, error) {
	return request(ctx, s, verbList, namespace, func(ctx context.Context) (*coordinationv1.LeaseList, error) {
		list, err := s.backend.list(ctx, namespace, opts)
		if err != nil {
			return nil, err
		}
		for i := range list.Items {
			if got := list.Items[i].Namespace; got != namespace {
				return nil, Final(fmt.Errorf("the client is confined to the namespace %q: use one that can reach %q",
					got, namespace))
			}
		}
		return list, nil
	})
}

func (s *Store) lease(
	ctx context.Context, v verb, key types.NamespacedName, send func(context.Context) (*coordinationv1.Lease, error),
) (record.Record, error) {
	return request(ctx, s, v, key.Namespace, func(ctx context.Context) (record.Record, error) {
		lease, err := send(ctx)
		if err != nil {
			return record.Record{}, err
		}
		if lease == nil || lease.Name != key.Name || lease.Namespace != key.Namespace {
			return record.Record{}, errWrongReply
		}
		if lease.UID != "" && !s.real.Load() {
			s.real.Store(true)
		}
		return record.Parse(lease), nil
	})
}

// request runs send on a goroutine of its own, so that a client that ignores ctx cannot hold up the caller.
func request[T any](
	ctx context.Context, s *Store, v verb, namespace string, send func(context.Context) (T, error),
) (T, error) {
	type result struct {
		value T
		err   error
	}
	var none T
	if err := ctx.Err(); err != nil {
		return none, &Error{verb: v, fault: Busy, err: err}
	}
	// client-go repeats a write after a 5xx with Retry-After, and tells only of the last attempt.
	var attempts atomic.Int32
	traced := ctx
	if v.writes() && s.line == nil {
		traced = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{WroteHeaders: func() { attempts.Add(1) }})
	}
	done := make(chan result, 1)
	go func() {
		r := result{err: errGoexit}
		defer func() { done <- r }()
		r.err = s.catchPanic(func() (err error) {
			r.value, err = send(traced)
			return err
		})
	}()
	var r result
	select {
	case r = <-done:
	case <-ctx.Done():
		r.err = ctx.Err()
	}
	if r.err == nil {
		s.worked(namespace, v)
		return r.value, nil
	}
	err := &Error{verb: v, fault: classify(v, r.err), err: r.err, repeated: attempts.Load() > 1}
	if err.fault == Race {
		s.worked(namespace, v)
	}
	return none, err
}

// A Panic is a panic in the caller's client. It travels as an error, so that everything is cleaned up on its
// way back to the caller's goroutine, where it is raised again.
type Panic struct {
	Value any // as given to panic
	stack []byte
}

func (p *Panic) Error() string { return fmt.Sprintf("the client panicked: %v\n%s", p.Value, p.stack) }

func (s *Store) catchPanic(f func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			panicked := &Panic{Value: value, stack: debug.Stack()}
			err = Final(panicked)
			if s.OnPanic != nil {
				s.OnPanic(panicked)
			}
		}
	}()
	return f()
}
