// Package release puts the released versions of the library beside the present one, in one program, so that
// tests and benchmarks can run them against one server. It builds those versions from git, through an overlay that
// leaves the checkout alone.
package release

import (
	"context"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
)

// commits has the release that introduced each stored format.
var commits = map[int]string{1: "71b522e", 2: "1319703"}

// Formats lists the stored formats of the releases, oldest first.
var Formats = slices.Sorted(maps.Keys(commits))

// A Version makes Clients.
type Version func(*rest.Config, Options) (*Client, error)

// Released has the release of each format. It is empty until the program has been through Relaunch.
var Released = map[int]Version{}

// Options is a Client's settings.
type Options struct {
	Identity  string
	TTL, Skew time.Duration
}

// A Locker is either version's Lock.
type Locker interface {
	Acquire(context.Context) (context.Context, error)
	TryAcquire(context.Context) (context.Context, error)
	Release(context.Context) error
}

// Status is what both versions say of a Lease.
type Status struct {
	Holder  string
	Waiters []string
	Expired bool
}

// A Client is what both versions can do, in types that belong to neither.
type Client struct {
	ErrHeld, ErrLost, ErrNotHeld error

	NewLock func(types.NamespacedName) (Locker, error)
	// NewSemaphore is nil in format 1, which has no shares.
	NewSemaphore func(key types.NamespacedName, limit int) (Locker, error)
	Slot         func(context.Context, Locker) (int, bool)
	Token        func(context.Context) (int64, bool)
	Depth        func(context.Context) int

	// Claim takes over from any holder for which gone, if not nil, reports true.
	Claim        func(ctx context.Context, key types.NamespacedName, holder string, gone func(holder string) bool) error
	Unclaim      func(ctx context.Context, key types.NamespacedName, holder string) error
	Inspect      func(context.Context, types.NamespacedName) (Status, error)
	ForceRelease func(context.Context, types.NamespacedName) error
	Prune        func(ctx context.Context, namespace string) (int, error)

	Names interface {
		Register(ctx context.Context, namespace, name string, owner types.NamespacedName) error
		Deregister(ctx context.Context, namespace, name string, owner types.NamespacedName) error
		Owner(ctx context.Context, namespace, name string) (types.NamespacedName, error)
		Rename(ctx context.Context, namespace, from, to string, owner types.NamespacedName) error
		TryLock(ctx context.Context, namespace, name string) error
		Unlock(ctx context.Context, namespace, name string) error
	}
}
