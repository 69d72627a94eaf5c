// Package store sends Lease requests through a Backend, says what their errors mean, and follows the API
// server's clock.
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

// A Backend is what one kind of client must provide.
type Backend interface {
	Get(ctx context.Context, key types.NamespacedName) (*coordinationv1.Lease, error)
	Create(ctx context.Context, w *record.Write, dryRun []string) (*coordinationv1.Lease, error)
	Patch(
		ctx context.Context, key types.NamespacedName, w *record.Write, dryRun []string,
	) (*coordinationv1.Lease, error)
	Delete(ctx context.Context, key types.NamespacedName, pre *metav1.Preconditions) error
	List(ctx context.Context, namespace string, opts metav1.ListOptions) (*coordinationv1.LeaseList, error)
	Watch(ctx context.Context, namespace string, opts metav1.ListOptions) (watch.Interface, error)
}

var (
	// ErrCannotWatch is a Backend's answer if its client has no way to watch.
	ErrCannotWatch = Final(errors.New("this client cannot watch"))
	// ErrDryRun means that a write succeeded as a dry run that nobody asked for.
	ErrDryRun = Final(errors.New(
		"the client makes every write a dry run, which stores nothing: use one without DryRun"))

	errWrongReply = errors.New("the reply is not the Lease that was asked for")
	errGoexit     = Final(errors.New("the client ended its goroutine without a reply"))
)

// Store reads and writes Leases. Each method makes one request, returns when its context ends even if the
// client underneath does not, and fails with an *Error.
type Store struct {
	// OnPanic, if set, hears of each panic in the client, with its stack. Set it before the first request.
	OnPanic func(*Panic)
	// OnSilence hears of each call of Suspect. It is set if the Backend has an HTTP client of its own.
	OnSilence func(sent time.Time)

	backend Backend
	clock   clock
	rights  *lru.Cache  // of each right
	real    atomic.Bool // a reply has shown that the backend is no fake
}

// New returns a Store over b.
func New(b Backend) *Store { return &Store{backend: b, rights: lru.New(maxRights)} }

// Now reads the local clock, and sets it beside the server's where the Store has seen that.
func (s *Store) Now() record.Now { return s.clock.read(time.Now()) }

// NoteDate is told the Date header of a reply that has just come, and when its request was sent.
func (s *Store) NoteDate(date, sent time.Time) {
	s.clock.date.Store(&sample{shown: date, sent: sent, received: time.Now()})
}

// Suspect says that a request sent at the given time has had no answer. If nothing else has been answered
// since, and the Store owns its connection, later requests go out on a new one.
func (s *Store) Suspect(sent time.Time) {
	if s.OnSilence != nil {
		s.OnSilence(sent)
	}
}

// Get reads a Lease from the server, never from a cache. That it does not exist is no error.
func (s *Store) Get(ctx context.Context, key types.NamespacedName) (record.Record, error) {
	r, err := s.lease(ctx, verbGet, key, func(ctx context.Context) (*coordinationv1.Lease, error) {
		return s.backend.Get(ctx, key)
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
			return record.Absent(key), s.backend.Delete(ctx, key, w.Delete)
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
			return s.backend.Patch(ctx, key, w, dryRun)
		}
		lease, err := s.backend.Create(ctx, w, dryRun)
		if err == nil && dryRun == nil && lease != nil && lease.UID != "" && lease.ResourceVersion == "" {
			return nil, ErrDryRun // Something on the way has made it one.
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
		list, err := s.backend.List(ctx, namespace, opts)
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
	if v.writes() && s.OnSilence == nil {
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
