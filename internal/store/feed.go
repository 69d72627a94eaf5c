package store

import (
	"context"
	"errors"
	"math"
	"strconv"
	"sync/atomic"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/record"
)

const (
	minRewatch = 50 * time.Millisecond
	maxRewatch = 5 * time.Second
)

// A Change is news of a Lease. If it has no Lease, something may have changed: read it.
type Change struct {
	Lease *coordinationv1.Lease
	// Panic is set if the client panicked.
	Panic error
}

// Feed follows one Lease by watch, and opens the watch again when it breaks. It keeps only the newest
// Change, so a slow reader never holds up the stream.
type Feed struct {
	changes       chan Change
	broken, heard atomic.Bool
	stop          context.CancelFunc
}

// Follow starts a Feed of a Lease. The caller must Stop it.
//
// With replay, the first event repeats from, which shows that the watch works.
func (s *Store) Follow(ctx context.Context, from record.Record, replay bool) *Feed {
	ctx, stop := context.WithCancel(ctx)
	f := &Feed{changes: make(chan Change, 1), stop: stop}
	opts := metav1.ListOptions{
		FieldSelector:   fields.OneTermEqualSelector(metav1.ObjectNameField, from.Key.Name).String(),
		ResourceVersion: from.ResourceVersion,
	}
	if revision, ok := from.Revision(); ok && replay && revision > 1 {
		opts.ResourceVersion = strconv.FormatInt(revision-1, 10)
	}
	go func() {
		if err := s.catchPanic(func() error {
			f.run(ctx, s, from, opts)
			return nil
		}); err != nil {
			f.publish(Change{Panic: err})
		}
	}()
	return f
}

// Changes delivers the newest Change.
func (f *Feed) Changes() <-chan Change { return f.changes }

// Broken reports that the watch has failed or closed, so that for now the caller must poll.
func (f *Feed) Broken() bool { return f.broken.Load() }

// Heard reports whether the watch has delivered anything.
func (f *Feed) Heard() bool { return f.heard.Load() }

// Stop ends the Feed.
func (f *Feed) Stop() { f.stop() }

func (f *Feed) run(ctx context.Context, s *Store, from record.Record, opts metav1.ListOptions) {
	fake := from.Fake() || from.Exists && from.ResourceVersion == ""
	gap := fake // On a fake the watch starts from the present.
	for pause := minRewatch; ; pause = min(2*pause, maxRewatch) {
		if fake {
			// Newer fakes of client-go first replay every later Lease of the namespace, and panic past 100.
			opts.ResourceVersion = strconv.Itoa(math.MaxInt32)
		}
		w, err := s.backend.Watch(ctx, from.Key.Namespace, opts)
		if err == nil && w != nil {
			s.worked(from.Key.Namespace, verbWatch)
			f.broken.Store(false)
			if gap {
				f.publish(Change{})
			}
			f.drain(ctx, w, from)
		}
		if !f.broken.Swap(true) {
			f.publish(Change{})
		}
		if err != nil && !worthRewatching(err, s.hasWorked(from.Key.Namespace, verbWatch)) {
			return
		}
		// The Lease's own resourceVersion may be too old to watch from, so start from any and read again.
		opts.ResourceVersion, gap = "0", true
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause + chance.From(ctx).UpTo(pause) + RetryAfter(err)):
		}
	}
}

func worthRewatching(err error, hasWorked bool) bool {
	switch classify(verbWatch, err) {
	case Permanent:
		return apierrors.IsResourceExpired(err) || apierrors.IsGone(err) || hasWorked && !errors.Is(err, ErrCannotWatch)
	case Denied:
		return hasWorked
	}
	return true
}

func (f *Feed) drain(ctx context.Context, w watch.Interface, from record.Record) {
	events := w.ResultChan()
	if from.Fake() {
		defer fakeWatchers.add(events)()
	}
	defer w.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case event, open := <-events:
			if !open || event.Type == watch.Error {
				return
			}
			// Fakes ignore the field selector.
			if object, ok := event.Object.(metav1.Object); ok && object.GetName() == from.Key.Name {
				f.heard.Store(true)
				f.publish(Change{Lease: leaseIn(event)})
			}
		}
	}
}

func leaseIn(event watch.Event) *coordinationv1.Lease {
	if event.Type == watch.Deleted {
		return nil
	}
	switch object := event.Object.(type) {
	case *coordinationv1.Lease:
		return object
	case *unstructured.Unstructured:
		if lease, err := ToLease(object); err == nil {
			return lease
		}
	}
	return nil
}

// ToLease returns the Lease that u stands for.
func ToLease(u *unstructured.Unstructured) (*coordinationv1.Lease, error) {
	lease := &coordinationv1.Lease{}
	return lease, runtime.DefaultUnstructuredConverter.FromUnstructured(u.Object, lease)
}

// publish replaces any unread Change. Only one goroutine sends, so the send cannot block.
func (f *Feed) publish(c Change) {
	select {
	case <-f.changes:
	default:
	}
	f.changes <- c
}
