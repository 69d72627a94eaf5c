package leaselock

import (
	"context"

	"github.com/leaselock/leaselock/internal/hold"
	"github.com/leaselock/leaselock/internal/testhook"
)

// Token returns the fencing token of the hold that ctx entered last, and false if it entered none. Each
// acquisition of a key has a higher token than all before it, and re-entry keeps the token. Where locks are
// nested, use [Lock.Token], which says whose token it is.
//
// A paused process can act after its hold has ended. To be safe from that, send the token with each read
// and write, and have the resource refuse any token below the highest that it has seen.
func Token(ctx context.Context) (int64, bool) {
	if h, ok := ctx.Value(testhook.LastHold{}).(testhook.Hold); ok {
		return h.Token()
	}
	return 0, false
}

// Depth returns the count of the hold that ctx entered last: how many of its Acquires are not yet released.
// It is zero if ctx entered none.
func Depth(ctx context.Context) int {
	if h, ok := ctx.Value(testhook.LastHold{}).(testhook.Hold); ok {
		return h.Depth()
	}
	return 0
}

// Abandoned returns whose hold had expired when the hold that ctx entered last took over from it. That holder
// may have left its work half done. It is false after a clean release. After [All] it looks at each Lock.
//
// The first code that runs inside the lock is told, in whichever process that is. Once it has released, nobody
// else is, so code that fails to repair the work should record that itself.
func Abandoned(ctx context.Context) (holder string, ok bool) {
	holder = hold.Abandoned(ctx)
	return holder, holder != ""
}
