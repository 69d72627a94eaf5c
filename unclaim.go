package leaselock

import (
	"context"

	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/txn"
)

// Unclaim ends holder's Claim, or its share. It returns nil if the Lease is absent or free, or has only others'
// shares. If someone else has it exclusively, Unclaim leaves it alone and returns a [*HeldError].
func (c *Client) Unclaim(ctx context.Context, key types.NamespacedName, holder string, opts ...Option) error {
	s, key, err := c.claimSettings(atUnclaim, key, holder, opts)
	if err != nil {
		return failureOn("unclaim", key, err)
	}
	lease := c.lease(key, s)
	v, err := unclaim(ctx, lease, holder)
	if err == nil {
		err = tidy(ctx, lease, v, s.deleteOnRelease)
	}
	return failureOn("unclaim", key, err)
}

func unclaim(ctx context.Context, lease txn.Lease, holder string) (txn.View, error) {
	var (
		start   = lease.Store.Now().Stamp
		tried   txn.View
		aimedAt record.Holding
	)
	res, err := lease.Run(ctx, txn.Brief(), lease.Recall(), func(v txn.View, facts txn.Facts) (*record.Write, error) {
		own, mine := v.Find(record.Hold{Kind: record.Claim, Holder: holder})
		_, same := v.Still(tried.Record, aimedAt)
		switch {
		case v.Free(), !mine && v.Shared():
			return nil, nil
		case facts.Unsure && !same && (tried.Source != txn.Remembered || !mine || !own.Acquired.Before(start)):
			return nil, nil // The reply was lost, and this hold began since. It is not ours to end.
		case !mine:
			return nil, refusal(v.Key, v.Holdings[0].Blocking(v.UntilExpired(v.Holdings[0])))
		case !same:
			tried, aimedAt = v, own
		}
		return v.Release(own, record.Claim, v.Now), nil
	})
	return res.View, err
}

// tidy finishes a release, given the View that it ended on.
func tidy(ctx context.Context, lease txn.Lease, v txn.View, deleteLease bool) error {
	if v = lease.Settle(ctx, v); !deleteLease {
		return nil
	}
	return lease.DeleteIfUnused(ctx, v)
}

// ForceRelease ends the acquisition that seen shows, whoever holds it and however often it has been renewed
// since. If that acquisition has already ended, it returns nil and leaves any later one alone. Given one of
// [Status.Shares] it ends that share, and given their Lease, all that it shows. A registered name is only
// unlocked.
//
// The holder is not told: another can enter while it still works, until its next renewal fails.
func (c *Client) ForceRelease(ctx context.Context, seen Status, opts ...Option) error {
	if seen.seen == nil {
		return failureOn("force release", seen.Key, invalid("the Status shows no Lease: pass one that Inspect returned"))
	}
	judged := seen.seen.lease
	s, key, err := c.defaults.forKey(atForceRelease, judged.Key, opts)
	if err != nil {
		return failureOn("force release", key, err)
	}
	lease, v := c.lease(key, s), txn.View{Reading: record.Reading{Record: judged}, Source: txn.Remembered}
	for _, h := range seen.seen.holdings {
		res, err := lease.Run(ctx, txn.Brief(), v.Hint(), func(v txn.View, _ txn.Facts) (*record.Write, error) {
			if now, still := v.Still(judged, h); still && (!v.IsName() || !v.NameUnlocked()) {
				return v.Evict(now, v.Now), nil
			}
			return nil, nil
		})
		if err != nil {
			return failureOn("force release", key, err)
		}
		if v = res.View; v.Source == txn.Written || res.Unsure {
			c.observer(key, s).Forced(v.Record, s.identity, h)
		}
	}
	return failureOn("force release", key, tidy(ctx, lease, v, s.deleteOnRelease))
}
