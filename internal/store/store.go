// Package store sends Lease requests through each kind of Kubernetes client, and sorts their errors.
package store

import (
	"context"
	"encoding/json"
	"errors"
	"runtime"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/leaselock/leaselock/internal/record"
)

// backend is what one kind of client must provide. Reads are live, never from a cache.
type backend interface {
	get(ctx context.Context, key types.NamespacedName) (*coordinationv1.Lease, error)
	create(ctx context.Context, w *record.Write) (*coordinationv1.Lease, error)
	patch(ctx context.Context, key types.NamespacedName, w *record.Write, body []byte) (*coordinationv1.Lease, error)
	delete(ctx context.Context, key types.NamespacedName, pre *metav1.Preconditions) error
	list(ctx context.Context, namespace string, opts metav1.ListOptions) (*coordinationv1.LeaseList, error)
	watch(ctx context.Context, namespace string, opts metav1.ListOptions) (watch.Interface, error)
}

var errEmptyReply = errors.New("the client returned neither a Lease nor an error")

// Store reads and writes Leases. Each method makes one request, returns when its context ends even if the
// client underneath does not, and fails with an *Error.
type Store struct {
	backend backend
	clock   clock
}

// Now reads the wall clock, and corrects it by the server's where the Store can see that.
func (s *Store) Now() record.Now { return s.clock.read(time.Now()) }

// Get reads a Lease. That it does not exist is no error.
func (s *Store) Get(ctx context.Context, key types.NamespacedName) (record.Record, error) {
	r, err := leaseRequest(ctx, verbGet, func() (*coordinationv1.Lease, error) { return s.backend.get(ctx, key) })
	if apierrors.IsNotFound(err) {
		return record.Absent(key), nil
	}
	return r, err
}

// Write sends w, and returns the Lease as w left it.
func (s *Store) Write(ctx context.Context, key types.NamespacedName, w *record.Write) (record.Record, error) {
	r, err := s.write(ctx, key, w)
	if r.Fake() {
		// A fake's watcher panics once 100 events are unread. Let its reader run.
		runtime.Gosched()
	}
	return r, err
}

func (s *Store) write(ctx context.Context, key types.NamespacedName, w *record.Write) (record.Record, error) {
	switch {
	case w.Create != nil:
		return leaseRequest(ctx, verbCreate, func() (*coordinationv1.Lease, error) { return s.backend.create(ctx, w) })
	case w.Delete != nil:
		return request(ctx, verbDelete, func() (record.Record, error) {
			return record.Absent(key), s.backend.delete(ctx, key, w.Delete)
		})
	default:
		return leaseRequest(ctx, verbPatch, func() (*coordinationv1.Lease, error) {
			body, err := json.Marshal(w.Patch)
			if err != nil {
				return nil, err
			}
			return s.backend.patch(ctx, key, w, body)
		})
	}
}

// List reads one page of Leases.
func (s *Store) List(ctx context.Context, namespace string, opts metav1.ListOptions) (*coordinationv1.LeaseList, error) {
	return request(ctx, verbList, func() (*coordinationv1.LeaseList, error) { return s.backend.list(ctx, namespace, opts) })
}

func leaseRequest(ctx context.Context, v verb, send func() (*coordinationv1.Lease, error)) (record.Record, error) {
	return request(ctx, v, func() (record.Record, error) {
		lease, err := send()
		if err != nil {
			return record.Record{}, err
		}
		if lease == nil || lease.Name == "" {
			return record.Record{}, errEmptyReply
		}
		return record.Parse(lease), nil
	})
}

// request runs send on a goroutine of its own, so that a client that ignores ctx cannot hold up the caller.
func request[T any](ctx context.Context, v verb, send func() (T, error)) (T, error) {
	type result struct {
		value T
		err   error
	}
	var none T
	if err := ctx.Err(); err != nil {
		return none, newError(v, err)
	}
	done := make(chan result, 1)
	go func() {
		value, err := send()
		done <- result{value, err}
	}()
	select {
	case r := <-done:
		if r.err != nil {
			return none, newError(v, r.err)
		}
		return r.value, nil
	case <-ctx.Done():
		return none, newError(v, ctx.Err())
	}
}
